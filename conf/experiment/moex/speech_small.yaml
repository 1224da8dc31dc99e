# @package _global_
# MoEx on speech in minutes on a CPU. Meant for a sample of Speech Commands; not the paper's setting.
defaults:
  - override /dataset: speech_commands
  - override /backbone: resnet20
  - override /optim: adamw
  - override /aug: moex

backbone:
  depth: 14
task:
  speech:
    p: 0.8
    noise: 0.2
train:
  epochs: 90
  batch_size: 32
  eval_every: 10
optim:
  lr: 0.005
  weight_decay: 0.3
