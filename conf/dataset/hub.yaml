# @package _global_
# Parquet or WebDataset shards on the Hugging Face Hub, with the recipe of dataset=folder.
defaults:
  - override /backbone: resnet50
  - override /optim: sgd_finetune

dataset:
  name: hub
  image_size: 224
  crop: window
backbone:
  pretrained: ${featmix.has_pretrained_weights:${backbone.name}}
train:
  epochs: 30
  batch_size: 16
mining:
  batch_size: 16
  # Without starting weights every layer is new.
  lr: ${featmix.if:${featmix.has_starting_weights:},0.001,0.01}
  new_lr: 0.01
