# The fine-grained recipe of SnapMix: the lr drops at epochs 80, 150 and 180 of 200.
name: sgd
lr: 0.001
new_lr: 0.01
nesterov: true
schedule: step
milestones: [0.4, 0.75, 0.9]
