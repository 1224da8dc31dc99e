# @package _global_
# Our guess, after Detectron2's Faster R-CNN with FPN for VOC. MoEx's recipe was not released.
defaults:
  - override /backbone: resnet50
  - override /optim: sgd_detection

dataset:
  name: voc
  image_size: 800
backbone:
  pretrained: ${featmix.has_pretrained_weights:${backbone.name}}
train:
  epochs: 18
  batch_size: 16
  eval_every: 3
