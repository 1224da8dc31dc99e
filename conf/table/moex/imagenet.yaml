title: MoEx on ImageNet
base: dataset=imagenet
metric: top1_error
columns:
  90 epochs: train.epochs=90 optim=sgd_step_imagenet
  300 epochs: train.epochs=300
rows:
  ResNet-50: backbone=resnet50 aug=none
  ResNet-50 + MoEx: backbone=resnet50 aug=moex
  ResNet-50 + CutMix:
    overrides: backbone=resnet50 aug=cutmix
    columns: 300 epochs
  ResNet-50 + CutMix + MoEx:
    overrides: backbone=resnet50 aug=[cutmix,moex] aug.moex.p=0.25
    columns: 300 epochs
  ResNeXt-50:
    overrides: backbone=resnext50 aug=none
    guess: &resnext ResNeXt-50 has ResNet-50's recipe.
  ResNeXt-50 + MoEx:
    overrides: backbone=resnext50 aug=moex
    guess: *resnext
  DenseNet-265: backbone=densenet265 train.batch_size=512 aug=none
  DenseNet-265 + MoEx: backbone=densenet265 train.batch_size=512 aug=moex
  ResNet-50*:
    overrides: experiment=cutmix/imagenet_resnet50 aug=none
    columns: 300 epochs
  ResNet-50* + Mixup:
    overrides: experiment=cutmix/imagenet_resnet50 aug=mixup
    guess: α 1.
    columns: 300 epochs
  ResNet-50* + Cutout:
    overrides: experiment=cutmix/imagenet_resnet50 aug=cutout
    guess: Cutout's side is half the image's.
    columns: 300 epochs
  ResNet-50* + CutMix:
    overrides: experiment=cutmix/imagenet_resnet50 aug=cutmix
    columns: 300 epochs
baselines: [ResNet-50, ResNeXt-50, DenseNet-265, ResNet-50*]
published:
  - source: Boyiliee/MoEx, ImageNet/README.md
    standing: authors
    statistic: best epoch
    figures:
      ResNet-50 + CutMix + MoEx: {300 epochs: 20.9}
      DenseNet-265 + MoEx: {300 epochs: 20.9}
  - source: clovaai/CutMix-PyTorch, README.md
    standing: authors
    statistic: best epoch
    figures:
      ResNet-50*: {300 epochs: 23.68}
      ResNet-50* + Mixup: {300 epochs: 22.58}
      ResNet-50* + Cutout: {300 epochs: 22.93}
      ResNet-50* + CutMix: {300 epochs: 21.40}
notes:
  - "* With CutMix's recipe in place of MoEx's: batch 256, Nesterov momentum, a tenth of the
    learning rate every 75 epochs, colour jitter and lighting noise."
  - MoEx's authors split each batch over 8 GPUs, and CutMix's over 4.
