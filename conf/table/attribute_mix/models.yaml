title: Attribute Mix with other fine-grained models, on ResNet-50
metric: top1_accuracy
columns:
  CUB: dataset=cub
  Aircraft: dataset=aircraft
  Cars: dataset=cars
rows:
  ResNet-50: experiment=attribute_mix/cub aug=none
  ResNet-50 + Attribute Mix:
    overrides: experiment=attribute_mix/cub aug=attribute_mix
    guess: The paper gives no optimiser or epoch counts, so these are SnapMix's, after 10 epochs for
      each round of mining.
  S3N: experiment=s3n/cub aug=none
  S3N + Attribute Mix:
    overrides: experiment=s3n/cub aug=attribute_mix
    guess: &heads The paper does not say how the two are combined. The model keeps its own recipe,
      heads and losses, and its targets are the mixed ones, averaged over the attributes.
  MGE-CNN: experiment=mge_cnn/cub aug=none
  MGE-CNN + Attribute Mix:
    overrides: experiment=mge_cnn/cub aug=attribute_mix
    guess: *heads
baselines: [ResNet-50, S3N, MGE-CNN]
published:
  - source: ChuaHanChong/ResearchBrain, _KnowledgeHub_/2004.02684.md
    standing: second-hand
    statistic: not stated
    figures:
      ResNet-50: {CUB: 85.3, Aircraft: 88.5, Cars: 91.7}
      ResNet-50 + Attribute Mix: {CUB: 88.4, Aircraft: 92.0, Cars: 94.9}
      S3N + Attribute Mix: {CUB: 89.2, Aircraft: 93.4, Cars: 95.2}
      MGE-CNN + Attribute Mix: {CUB: 89.3, Aircraft: 92.9, Cars: 95.0}
  - source: Papers with Code
    standing: second-hand
    statistic: not stated
    figures:
      S3N: {CUB: 88.5, Aircraft: 92.8, Cars: 94.7}
  - source: lbzhang/MGE-CNN, README.md
    standing: authors
    statistic: not stated
    figures:
      MGE-CNN: {CUB: 88.78}
notes:
  - S3N and MGE-CNN have their authors' recipes for CUB, which we use for Aircraft and Cars too. So the
    three models differ in their crops and epochs.
  - Each of MGE-CNN's crops uses its own expert's classifier. The authors' code uses the first one's.
