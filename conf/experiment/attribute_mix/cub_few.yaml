# @package _global_
# Few images for many epochs, so that the run without mixing overfits: 200 of a sample of CUB to
# train on, and 100 to validate. Chosen by training loss and validation error alone.
defaults:
  - /experiment/attribute_mix/cub_small

dataset:
  image_size: 128
  train_size: 300
  val_fraction: 0.3334
train:
  epochs: 20
  eval_every: 20
optim:
  lr: 0.05
  new_lr: 0.2
runtime:
  precision: bfloat16
