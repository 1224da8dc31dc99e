# @package _global_
# The Wide ResNet authors' schedule: the lr falls to a fifth at epochs 60, 120 and 160. They pad
# by reflection, and featmix with zeros. MoEx's λ and p are ours.
defaults:
  - override /dataset: cifar100
  - override /backbone: wrn28_10
  - override /optim: sgd_step
  - override /aug: moex

train:
  epochs: 200
  batch_size: 128
optim:
  weight_decay: 0.0005
  milestones: [0.3, 0.6, 0.8]
  gamma: 0.2
