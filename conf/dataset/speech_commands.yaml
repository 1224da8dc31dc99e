# @package _global_
# The recipe of tugstugi/pytorch-speech-commands. That lowers the lr when the validation loss
# stalls; here it drops after half and three quarters of the run.
defaults:
  - override /backbone: densenet100

dataset:
  name: speech_commands
train:
  epochs: 70
  batch_size: 64
optim:
  lr: 0.01
  nesterov: false
  weight_decay: 0.01
