# @package _global_
# The authors' recipe for CUB: ResNet-50 at 448 px, 60 epochs.
defaults:
  - override /dataset: cub
  - override /backbone: resnet50
  - override /optim: sgd_finetune
  - override /task: s3n

dataset:
  crop: resized
  crop_scale: [0.5, 1.0]
  squash: true
  crop_fraction: 0.7467 # 448 of 600
train:
  epochs: 60
  batch_size: 16
optim:
  nesterov: false
  milestones: [0.66] # after epoch 40
