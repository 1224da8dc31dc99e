# The tag picks the classic ImageNet weights, which the fine-grained recipes start from.
name: resnet18.tv_in1k
