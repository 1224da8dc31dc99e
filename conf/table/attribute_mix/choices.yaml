title: Choices that the Attribute Mix paper leaves open, on CUB with ResNet-50
base: experiment=attribute_mix/cub
metric: top1_accuracy
guess: The paper gives no optimiser or epoch counts, so these are SnapMix's, after 10 epochs for
  each round of mining.
rows:
  Peak's region, all labels: mining.rule=peak aug.attribute_mix.labels=all
  Peak's region, one slot: mining.rule=peak aug.attribute_mix.labels=slot
  Above the mean, all labels: mining.rule=mean aug.attribute_mix.labels=all
  Above the mean, one slot: mining.rule=mean aug.attribute_mix.labels=slot
  Clustered parts, all labels: mining.method=cluster aug.attribute_mix.labels=all
  Clustered parts, one slot: mining.method=cluster aug.attribute_mix.labels=slot
published: []
