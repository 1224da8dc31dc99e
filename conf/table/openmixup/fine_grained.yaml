title: OpenMixup's benchmark on CUB and Aircraft
metric: top1_accuracy
statistic: median_of_last_10
columns:
  CUB R18: experiment=openmixup/cub
  CUB RX50: experiment=openmixup/cub backbone=resnext50
  Aircraft R18: experiment=openmixup/aircraft
  Aircraft RX50: experiment=openmixup/aircraft backbone=resnext50
rows:
  Baseline: aug=none
  Mixup: aug=mixup
  CutMix: aug=cutmix
  Manifold Mixup: aug=manifold_mixup
  FMix: aug=fmix
  ResizeMix: aug=resizemix
  MoEx:
    overrides: aug=moex
    guess: MoEx has λ 0.9 and p 0.5.
  Attribute Mix:
    overrides: aug=attribute_mix
    guess: Attribute Mix has k 3 and α 1, after 10 epochs for each round of mining.
  SaliencyMix: aug=saliencymix
  PuzzleMix: aug=puzzlemix
  AutoMix: aug=automix
  SAMix: aug=samix
published:
  - source: Westlake-AI/openmixup, docs/en/mixup_benchmarks/Mixup_downstream.md
    standing: authors
    statistic: median of last 10 epochs
    figures:
      Baseline: {CUB R18: 77.68, CUB RX50: 83.01, Aircraft R18: 80.23, Aircraft RX50: 85.10}
      Mixup: {CUB R18: 78.39, CUB RX50: 84.58, Aircraft R18: 79.52, Aircraft RX50: 85.18}
      CutMix: {CUB R18: 78.40, CUB RX50: 85.68, Aircraft R18: 78.84, Aircraft RX50: 84.55}
      Manifold Mixup: {CUB R18: 79.76, CUB RX50: 86.38, Aircraft R18: 80.68, Aircraft RX50: 86.60}
      SaliencyMix: {CUB R18: 77.95, CUB RX50: 83.29, Aircraft R18: 80.02, Aircraft RX50: 84.31}
      FMix: {CUB R18: 77.28, CUB RX50: 84.06, Aircraft R18: 79.36, Aircraft RX50: 86.23}
      ResizeMix: {CUB R18: 78.50, CUB RX50: 84.77, Aircraft R18: 78.10, Aircraft RX50: 84.08}
      PuzzleMix: {CUB R18: 78.63, CUB RX50: 84.51, Aircraft R18: 80.76, Aircraft RX50: 86.23}
      AutoMix: {CUB R18: 79.87, CUB RX50: 86.56, Aircraft R18: 81.37, Aircraft RX50: 86.72}
      SAMix: {CUB R18: 81.11, CUB RX50: 86.83, Aircraft R18: 82.15, Aircraft RX50: 86.80}
notes:
  - The published results are all OpenMixup's runs, under one recipe. The rows for MoEx and Attribute
    Mix are ours, and their settings were not tuned for it.
  - R18 is ResNet-18 and RX50 is ResNeXt-50, both from torchvision's ImageNet weights.
  - OpenMixup shrinks a training image to 256 pixels before it crops, and we crop the image itself.
  - For CutMix, FMix, AutoMix and SAMix, OpenMixup avoids making an image its own partner; with us,
    one in 16 is. Its classifier starts with a standard deviation of 0.01, and ours as torch starts it.
  - SaliencyMix has the released code's arbitrary centre, and PuzzleMix its inexact transport.
  - AutoMix and SAMix are scored by the network's head for mixed images; the source does not say
    which of its four heads it shows. Its mixer's learning rate ends at 5e-4, and ours at 0.
