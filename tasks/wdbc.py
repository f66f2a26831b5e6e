"""The Wisconsin diagnostic breast cancer data (Wolberg, Street, Mangasarian; UCI): 569 rows, 30 features."""

import numpy as np
from sklearn.datasets import load_breast_cancer

from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.task import Task

from .wbc import CLASSES


def load() -> Task:
    """Return the table from scikit-learn's own files, with "malignant" as the positive class."""
    data = load_breast_cancer(as_frame=True)
    frame = data.data.rename(columns=str)
    # scikit-learn numbers malignant 0 and benign 1.
    y = (data.target == 0).to_numpy(dtype=np.int64)
    return Task(
        name="wdbc",
        train=TableDataset(frame, y),
        classes=CLASSES,
        positive="malignant",
        public=True,
        features=tuple(frame.columns),
    )
