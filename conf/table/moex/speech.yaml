title: MoEx on Speech Commands v0.01
base: dataset=speech_commands
metric: top1_error
guess: The recipe is that of the published baselines, but the learning rate drops at fixed epochs,
  and the decibels are rescaled. The MoEx paper's settings for speech could not be read.
rows:
  DenseNet-BC-100: aug=none
  DenseNet-BC-100 + MoEx:
    overrides: aug=moex
    guess: Where and how MoEx acts is our choice, as on CIFAR (pono after the stem, p 0.5, λ 0.9).
  WRN-28-10: backbone=wrn28_10 train.batch_size=96 aug=none
  WRN-28-10 + MoEx:
    overrides: backbone=wrn28_10 train.batch_size=96 aug=moex
    guess: Where and how MoEx acts is our choice, as on CIFAR (pono after the stem, p 0.5, λ 0.9).
baselines: [DenseNet-BC-100, WRN-28-10]
published:
  - source: tugstugi/pytorch-speech-commands, README.md
    standing: authors
    statistic: not stated
    figures:
      DenseNet-BC-100: 2.84
      WRN-28-10: 2.06
notes:
  - The test set is all 6,835 clips of testing_list.txt, without silence. Always answering "unknown"
    is right on 62.4 % of them. It is not the balanced test of keyword-spotting papers.
  - The published figures are that recipe's own, and not the MoEx paper's.
