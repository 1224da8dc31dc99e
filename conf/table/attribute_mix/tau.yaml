title: The pool's entropy threshold, on CUB with ResNet-50
base: experiment=attribute_mix/cub aug=attribute_mix_plus
  aug.attribute_mix_plus.pool=${dataset.root}/pools/${dataset.name}
metric: top1_accuracy
guess: The paper gives no optimiser, epoch counts, temperature or pool. We use SnapMix's recipe,
  10 epochs for each round of mining, and a temperature of 1.
factors: threshold in bits
rows:
  No pool: aug=attribute_mix
  τ 0.5: aug.attribute_mix_plus.tau=0.5
  τ 1: aug.attribute_mix_plus.tau=1
  τ 1.5: aug.attribute_mix_plus.tau=1.5
  τ 2: aug.attribute_mix_plus.tau=2
  τ 2.5: aug.attribute_mix_plus.tau=2.5
  τ 3: aug.attribute_mix_plus.tau=3
  No filter: aug.attribute_mix_plus.keep=1
published:
  - source: ChuaHanChong/ResearchBrain, _KnowledgeHub_/2004.02684.md
    standing: second-hand
    statistic: not stated
    figures: {No pool: 88.4, τ 1.5: 89.4}
notes:
  - The result for τ 1.5 is from a pool with added noise.
