title: OpenMixup's benchmark on CIFAR-100, ResNet-18
base: experiment=openmixup/cifar100
metric: top1_accuracy
statistic: median_of_last_10
columns:
  200 epochs: train.epochs=200
  400 epochs: train.epochs=400
  800 epochs: train.epochs=800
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
  AutoMix:
    overrides: aug=automix optim.min_lr=0.05 train.ema_decay=0.999
    weights: ema
    guess: &averaged The cosine of AutoMix and SAMix ends at 0.05, so their published figures probably
      belong to an averaged network. Ours are of a moving average with decay 0.999.
  SAMix:
    overrides: aug=samix optim.min_lr=0.05 train.ema_decay=0.999
    weights: ema
    guess: *averaged
published:
  - source: Westlake-AI/openmixup, docs/en/mixup_benchmarks/Mixup_cifar.md
    standing: authors
    statistic: median of last 10 epochs
    figures:
      Baseline: {200 epochs: 76.42, 400 epochs: 77.73, 800 epochs: 78.04}
      Mixup: {200 epochs: 78.52, 400 epochs: 79.34, 800 epochs: 79.12}
      CutMix: {200 epochs: 79.45, 400 epochs: 79.58, 800 epochs: 78.17}
      Manifold Mixup: {200 epochs: 79.18, 400 epochs: 80.18, 800 epochs: 80.35}
      SaliencyMix: {200 epochs: 79.75, 400 epochs: 79.64, 800 epochs: 79.12}
      FMix: {200 epochs: 78.91, 400 epochs: 79.91, 800 epochs: 79.69}
      ResizeMix: {200 epochs: 79.56, 400 epochs: 79.19, 800 epochs: 80.01}
      PuzzleMix: {200 epochs: 79.96, 400 epochs: 80.82, 800 epochs: 81.13}
      AutoMix: {200 epochs: 80.12, 400 epochs: 81.78, 800 epochs: 82.04}
      SAMix: {200 epochs: 81.21, 400 epochs: 81.97, 800 epochs: 82.30}
notes:
  - The published results are all OpenMixup's runs, under one recipe. The rows for MoEx and Attribute
    Mix are ours, and their settings were not tuned for it.
  - For CutMix and FMix, OpenMixup avoids making an image its own partner, and we do not. Its
    classifier starts with a standard deviation of 0.01, and ours as torch starts it.
  - SaliencyMix has the released code's arbitrary centre, and PuzzleMix its inexact transport.
