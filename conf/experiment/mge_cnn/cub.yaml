# @package _global_
# The authors' recipe for CUB: four ResNet-50s at 448 px, 100 epochs.
defaults:
  - override /dataset: cub
  - override /backbone: resnet50
  - override /optim: sgd_finetune
  - override /task: mge_cnn

dataset:
  squash: false
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
train:
  epochs: 100
  batch_size: 10
optim:
  nesterov: false
  milestones: [0.3, 0.6, 0.9]
