# @package _global_
# OpenMixup's fine-grained benchmark, with its settings for each method. Choose one with aug=.
defaults:
  - override /dataset: cub
  - override /backbone: resnet18_tv
  - override /optim: sgd_cosine

dataset:
  image_size: 224
  crop: resized
  crop_scale: [0.5, 1]
train:
  epochs: 200
  batch_size: 16
  drop_last: true
optim:
  lr: ${featmix.if:${featmix.has_starting_weights:},0.001,0.01}
  weight_decay: 0.0005
  warmup_epochs: 0
aug:
  mixup: {alpha: 0.2, p: 1}
  cutmix: {alpha: 1, p: 1}
  manifold_mixup: {alpha: 0.5, sites: [input, stage1, stage2]}
  fmix: {alpha: 0.2, spectrum: released}
  saliencymix: {alpha: 0.2, p: 1, center: random}
  puzzlemix: {transport: released, grids: [2, 4, 8], transport_grid: 1}
  automix: {lr: 0.01, final_momentum: 0.99999}
  samix: {lr: 0.01, final_momentum: 0.99999, slope: 1, dropout: 0.1}
