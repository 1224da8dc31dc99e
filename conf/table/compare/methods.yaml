# featmix reproduce compare/methods dataset=folder dataset.root=pets
# These methods suit any image classifier, need no stage, and add little to a step's time.
title: Which mixing suits your data
needs: dataset
rank: true
seeds: [0, 1, 2, 3, 4]
rows:
  No mixing: aug=none
  Mixup: aug=mixup
  CutMix: aug=cutmix
  MoEx: aug=moex
  CutMix + MoEx: aug=[cutmix,moex]
notes:
  - No method's settings were tuned. Mixing slows learning, so short runs favour no mixing.
