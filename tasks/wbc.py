"""The original Wisconsin breast cancer data (Wolberg; UCI): 699 rows of nine scores from 1 to 10."""

from pathlib import Path

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.tables.reading import read_table
from neuroevo.data.tables.source import Source
from neuroevo.data.task import Task

FILE_NAME = "breast-cancer-wisconsin.data"
URL = "https://archive.ics.uci.edu/dataset/15/breast+cancer+wisconsin+original"
CLASSES = ("benign", "malignant")
FEATURES = (
    "clump_thickness",
    "cell_size_uniformity",
    "cell_shape_uniformity",
    "marginal_adhesion",
    "epithelial_cell_size",
    "bare_nuclei",
    "bland_chromatin",
    "normal_nucleoli",
    "mitoses",
)
# The codes of the classes in the file.
_BENIGN = 2
_MALIGNANT = 4


def load(data_dir: str | Path) -> Task:
    """Read the table from `data_dir`, with "malignant" as the positive class."""
    path = Path(data_dir).expanduser() / FILE_NAME
    if not path.is_file():
        raise InputError(f"There is no {path}. Download it from {URL}, and set data_dir to its folder.")
    names = ("id", *FEATURES, "class")
    table = read_table(path, header=False)
    if table.shape[1] != len(names) or not table.iloc[:, -1].isin((_BENIGN, _MALIGNANT)).all():
        raise InputError(f"{path} should have {len(names)} columns, the last 2 or 4. Download it from {URL}.")
    table.columns = list(names)
    # The sample codes repeat, so rows are named by position.
    frame = Source(names=names, header=False, target="class").attach(table[list(FEATURES)])
    return Task(
        name="wbc",
        train=TableDataset(frame, (table["class"] == _MALIGNANT).to_numpy(dtype=np.int64)),
        classes=CLASSES,
        positive="malignant",
        features=FEATURES,
        public=True,
    )
