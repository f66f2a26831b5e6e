"""The dataset that holds a table's rows before they are encoded."""

import numpy as np
import pandas as pd
from torch.utils.data import Dataset


class TableDataset(Dataset):
    """Parsed feature columns and their targets. They are encoded later, after the training rows are chosen.

    Args:
        frame: the feature columns, with N rows.
        y: `[N]` int64 class indices, or float values.
        numbers: `[N]` the number of each row in its file, from 0.
    """

    def __init__(self, frame: pd.DataFrame, y: np.ndarray, numbers: np.ndarray | None = None) -> None:
        if len(frame) != len(y):
            raise ValueError(f"{len(frame)} rows of features do not match {len(y)} targets.")
        self.frame = frame
        self.y = y
        self.numbers = np.arange(len(y)) if numbers is None else numbers

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[pd.Series, np.generic]:
        return self.frame.iloc[index], self.y[index]
