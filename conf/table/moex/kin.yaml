title: MoEx beside other methods on feature statistics, on CIFAR-100 with ResNet-110
base: dataset=cifar100 backbone=resnet110
metric: top1_error
rows:
  Baseline: aug=none
  MoEx:
    overrides: aug=moex
    guess: &moex MoEx has λ 0.9 and p 0.5 on this network.
  MoEx, channel moments:
    overrides: aug=moex aug.moex.norm=instance
    guess: *moex
  pAdaIN: aug=padain
  MixStyle: aug=mixstyle
  EFDMix: aug=efdmix
  DSU: aug=dsu
published: []
notes:
  - Only MoEx mixes the labels. The other four have their authors' settings, which were not tuned for
    this network. They aim at domain shift, which the clean test images do not measure.
