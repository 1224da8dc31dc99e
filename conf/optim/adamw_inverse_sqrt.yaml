# fairseq's recipe for DynamicConv on IWSLT14.
name: adamw
lr: 0.0005
betas: [0.9, 0.98]
weight_decay: 0.0001
schedule: inverse_sqrt
warmup_steps: 4000
warmup_lr: 1.0e-7
