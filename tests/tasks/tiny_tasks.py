"""Settings that train on the tiny copies of ModelNet and VOC, in three steps an epoch."""

SHAPES = (
    *("dataset=modelnet10", "dataset.points=32", "train.batch_size=5", "train.epochs=2"),
    "runtime.device=cpu",
)
NETWORK = ("backbone=timm", "backbone.name=test_resnet", "backbone.pretrained=false")
DETECTION = (
    *("dataset=voc", *NETWORK, "dataset.image_size=64", "optim=adam", "train.eval_every=1"),
    *("detector.channels=16", "detector.hidden=32", "detector.smallest_anchor=16"),
    *("detector.proposals=20", "detector.regions=16", "detector.min_score=0"),
    *("train.batch_size=2", "train.epochs=2", "runtime.device=cpu"),
)
