# @package _global_
# OpenMixup's CIFAR-100 benchmark, with its settings for each method. Choose one with aug=.
defaults:
  - override /dataset: cifar100
  - override /backbone: resnet18_cifar
  - override /optim: sgd_cosine

dataset:
  padding_mode: reflect
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.201]
train:
  epochs: 200
  batch_size: 100
optim:
  lr: 0.1
  warmup_epochs: 0
aug:
  mixup: {alpha: 1, p: 1}
  cutmix: {alpha: 0.2, p: 1}
  manifold_mixup: {alpha: 2, sites: [input, stage1, stage2]}
  fmix: {alpha: 0.2, spectrum: released}
  saliencymix: {alpha: 0.2, p: 1, center: random}
  puzzlemix: {transport: released}
  automix: {sees_lam: false, mask_loss_decay: false}
  samix: {mask_loss_decay: false}
