# @package _global_
# The recipe of MoEx. On a small GPU, train.accumulation splits the batch.
defaults:
  - override /backbone: resnet50
  - override /optim: sgd_cosine

dataset:
  name: imagenet
  image_size: 224
  crop: resized
train:
  epochs: 300
  batch_size: 1792
aug:
  moex:
    p: 1
  cutmix:
    p: 1
