# @package _global_
# DeiT-S on ImageNet, with the defaults of facebookresearch/deit's main.py at 0282d2a and a batch
# of 1,024. It has not been run at full size.
#   featmix train experiment=deit/imagenet_small runtime.devices=4
# Label smoothing is a method here, so the run without mixing is aug=label_smoothing.
#
# It departs from the authors' code in five ways:
# - There is no repeated augmentation. An epoch shows every image once, where DeiT's shows a third
#   of the images three times each.
# - The learning rate changes at every step, and the cosine begins after the warm-up. DeiT's rate
#   changes once an epoch, and its cosine counts from the first epoch.
# - Mixing partners are a random permutation of the batch, where DeiT reverses the batch.
# - A GPU computes in bfloat16 if it can. runtime.precision=float16 gives DeiT's precision.
# - The learning rate is fixed, so scale optim.lr yourself if you change train.batch_size.
defaults:
  - override /dataset: imagenet
  - override /backbone: timm
  - override /optim: adamw
  - override /aug: [mixup_or_cutmix, label_smoothing]

dataset:
  interpolation: bicubic
  auto_augment: rand-m9-mstd0.5-inc1
  random_erasing: 0.25
backbone:
  name: deit_small_patch16_224
  options:
    drop_path_rate: 0.1
train:
  epochs: 300
  batch_size: 1024
  accumulation: 1
  drop_last: true
  ema_decay: 0.99996
optim:
  lr: 0.001 # 0.0005 for each 512 images of a batch
  weight_decay: 0.05
  decay_norms_and_biases: false
  warmup_epochs: ${featmix.warmup_epochs:5}
  warmup_lr: 1.0e-6
  min_lr: 1.0e-5
