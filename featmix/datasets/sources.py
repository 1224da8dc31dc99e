"""Where the official archives are."""

from featmix.data.locate import Source

SOURCES = {
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        ("c58f30108f718f92721af3b95e74349a",),
        "cifar-10-batches-py",
        is_automatic=True,
    ),
    "cifar100": Source(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        ("eb9058c3a382ffc7106e4002c42a8d85",),
        "cifar-100-python",
        is_automatic=True,
    ),
    "cub": Source(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        ("97eceeb196236b17998738112f37df78",),
        "CUB_200_2011",
    ),
    "aircraft": Source(
        "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
        ("d4acdd33327262359767eeaa97a4f732", "32eca553f897e747706144f3bb444df0"),
        "fgvc-aircraft-2013b",
    ),
}
