# @package aug
# DeiT's mixing: each batch gets either Mixup or CutMix, with equal chance.
active: {mixup: true, cutmix: true}
one_of: [mixup, cutmix]
mixup: {alpha: 0.8}
cutmix: {p: 1.0}
