# For a pretrained backbone and large images.
batch_size: 16
lr: 0.001
new_lr: 0.01
