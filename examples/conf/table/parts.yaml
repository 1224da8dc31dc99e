# Do parts that correspond help? scripts/write_control_masks.py writes control_masks/ first.
# Given as files, erased masks bring no mined weights: all rows start alike, and train as long.
title: Attribute Mix by the source of its masks, on 200 images of CUB
base: experiment=attribute_mix/cub_few
seeds: [0, 1, 2]
metric: [top1_error, calibration_error, map_correlation]
rows:
  No mixing: mining.method=cluster aug.attribute_mix.mix=false aug.attribute_mix.erased=0
  Random patches: mining.method=own mining.masks=control_masks/random.npz
  Erased masks: mining.method=own mining.masks=control_masks/erased.npz
  Clustered masks: mining.method=cluster
