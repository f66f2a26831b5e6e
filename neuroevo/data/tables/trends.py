"""Whether a target rises or falls with time, and so will leave the range that training saw."""

import numpy as np
import pandas as pd

_MIN_ROWS = 30
_LEVELS_GAIN = 0.85  # levels must cut the error to this share to be worth the limit on their range
_STANDARD_ERRORS = 2  # in each half of the time, which chance gives once in a thousand tables
_FEWEST_INDEPENDENT = 3  # so that a smooth curve can be a trend
_MAX_COVARIATES = 100


def has_trend(series: pd.Series) -> bool:
    third = len(series) // 3
    change = series.tail(third).mean() - series.head(third).mean()
    return len(series) >= _MIN_ROWS and bool(abs(change) > series.std())


def levels_tell(frame: pd.DataFrame, newest: str, earlier: list[str], trending: list[str]) -> bool:
    """Whether the levels of the target and of other columns cut a linear model's error on the next change."""
    changes = frame[earlier].sub(frame[newest], axis=0)
    following = frame[newest].diff().to_numpy()[1:]
    without, with_levels = (
        _unexplained(following, inputs.fillna(inputs.mean()).to_numpy()[:-1]).std()
        for inputs in (changes, changes.join(frame[[newest, *trending]]))
    )
    return bool(with_levels < _LEVELS_GAIN * without)


def fit_slopes(times: pd.DataFrame, others: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """For the `times` that `y` follows steadily, its rise for each unit of them, all else being equal."""
    others = others[:, : min(_MAX_COVARIATES, len(y) // 10)]
    steady = [one for one in times if _is_steady(times[one], np.c_[others, times.drop(columns=one)], y)]
    # Columns that tell much the same time hide each other.
    steady = steady or [one for one in times if _is_steady(times[one], others, y)][:1]
    slopes = np.linalg.lstsq(_unexplained(times[steady].to_numpy(float), others), y, rcond=None)[0]
    return dict(zip(steady, slopes.tolist(), strict=True))


def _is_steady(time: pd.Series, others: np.ndarray, y: np.ndarray) -> bool:
    """Whether `y` moves one way in both halves of the time, as it does not with one jump or one season."""
    middle, signs, order = np.median(time.unique()), 0, np.argsort(time.to_numpy(), kind="stable")
    for half in (order[time.iloc[order] <= middle], order[time.iloc[order] >= middle]):
        t, rest = _unexplained(np.c_[time, y][half], others[half]).T
        if len(half) >= _MIN_ROWS / 2 and t.std() > 1e-6 * time.std() and rest.std() > 1e-6 * y.std():
            r, errors = np.corrcoef(t, rest)[0, 1], _unexplained(rest, t[:, None])
            # Errors that last from row to row are fewer independent ones.
            lasting = max(0, errors[1:] @ errors[:-1] / (errors @ errors or 1))
            rows = max(_FEWEST_INDEPENDENT, (len(half) - others.shape[1]) * (1 - lasting) / (1 + lasting))
            signs += np.sign(r) * (r**2 * rows > _STANDARD_ERRORS**2 * (1 - r**2))
    return abs(signs) == 2


def _unexplained(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The residuals of a linear regression on `x`."""
    x = np.c_[(x - x.mean(axis=0)) / np.where(np.ptp(x, axis=0), x.std(axis=0), np.inf), np.ones(len(x))]
    return values - x @ np.linalg.lstsq(x, values, rcond=1e-6)[0]
