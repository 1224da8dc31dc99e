# @package _global_
# He et al.'s ResNet-20 for CIFAR-10, with the recipe of akamaster/pytorch_resnet_cifar10: about
# 2.4 PFLOP. That repository reached 8.27 % top-1 error in its best epoch; the paper has 8.75 %.
defaults:
  - override /dataset: cifar10
  - override /backbone: resnet20
  - override /optim: sgd_step
  - override /aug: none

backbone:
  shortcut: pad
dataset:
  # ImageNet's, as in that repository.
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
train:
  epochs: 200
  batch_size: 128
optim:
  nesterov: false
