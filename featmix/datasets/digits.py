"""scikit-learn's 1,797 handwritten digits of 8 × 8 pixels.

They are scaled to 0 to 255, with three equal channels. The split is ours: a fixed quarter of each
class is the test set.
"""

from importlib.metadata import distribution

import numpy as np

from featmix.data.dataset import Dataset
from featmix.data.images import ArrayImages
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.data.splits import stratified

TEST_FRACTION = 0.25
# sklearn.datasets.load_digits reads this file, but importing that function takes seconds.
TABLE = "sklearn/datasets/data/digits.csv.gz"


@register_dataset("digits")
def read(settings: DatasetSettings) -> Dataset:
    table = np.loadtxt(str(distribution("scikit-learn").locate_file(TABLE)), delimiter=",")
    grey = np.rint(table[:, :64] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8, 1)
    pixels, labels = grey.repeat(3, axis=3), table[:, 64].astype(np.int64)
    train, test = stratified(labels, TEST_FRACTION)
    return Dataset(
        name=settings.name,
        classes=[str(digit) for digit in range(10)],
        train=ArrayImages(pixels[train], labels[train]),
        test=ArrayImages(pixels[test], labels[test]),
        layout="scikit-learn's table",
        mean=(round(float(grey[train].mean()) / 255, 4),) * 3,
        std=(round(float(grey[train].std()) / 255, 4),) * 3,
    )
