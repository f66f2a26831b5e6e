"""Detecting a target that rises or falls with time, and so will leave its training range.

A calendar cycle is a feature only if the training rows span all of it, and features that tell the time are
held within their training range. If the target of a regression moves the same way in both halves of a date,
that straight line becomes the feature `trend`, which is not held, and the nets learn what to add to it.

A forecast's target has a trend if the means of the first and last third of its training rows differ by more
than its standard deviation. The nets then read changes and predict the next change, and an ensemble takes
their mean. This needs two lags. It is not done if the levels cut a linear model's error by 15%, as when one
price follows another; such a model answers only near its training range.
"""

import numpy as np
import pandas as pd

_MIN_ROWS = 30
_LEVELS_GAIN = 0.85  # levels may leave their training range, so they must cut the error to this share
_STANDARD_ERRORS = 2  # needed in each half of the time; chance gives that in one of a thousand tables
_MIN_INDEPENDENT = 3  # at least this many rows count as independent, so a smooth curve can be a trend
_MAX_COVARIATES = 100


def has_trend(series: pd.Series) -> bool:
    """Return whether the means of the first and the last third differ by more than the standard deviation."""
    third = len(series) // 3
    change = series.tail(third).mean() - series.head(third).mean()
    return len(series) >= _MIN_ROWS and bool(abs(change) > series.std())


def levels_help(frame: pd.DataFrame, newest: str, earlier: list[str], trending: list[str]) -> bool:
    """Return whether a linear model predicts the target's next change better with levels than with changes.

    Args:
        newest: the column of the target's newest value.
        earlier: the columns of its earlier values.
        trending: other columns that have a trend.
    """
    changes = frame[earlier].sub(frame[newest], axis=0)
    following = frame[newest].diff().to_numpy()[1:]
    without, with_levels = (
        _residuals(following, inputs.fillna(inputs.mean()).to_numpy()[:-1]).std()
        for inputs in (changes, changes.join(frame[[newest, *trending]]))
    )
    return bool(with_levels < _LEVELS_GAIN * without)


def fit_slopes(times: pd.DataFrame, others: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Return the slope of `y` `[N]` over each column of `times` in which it has a steady trend.

    The linear effect of `others` `[N, features]` is removed first.
    """
    others = others[:, : min(_MAX_COVARIATES, len(y) // 10)]
    steady = [name for name in times if _is_steady(times[name], np.c_[others, times.drop(columns=name)], y)]
    # Columns that hold nearly the same time hide each other's effect, so each is also tried alone.
    steady = steady or [name for name in times if _is_steady(times[name], others, y)][:1]
    slopes = np.linalg.lstsq(_residuals(times[steady].to_numpy(float), others), y, rcond=None)[0]
    return dict(zip(steady, slopes.tolist(), strict=True))


def _is_steady(time: pd.Series, others: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `y` moves the same way in both halves of the time. One jump or one season does not."""
    middle = np.median(time.unique())
    order = np.argsort(time.to_numpy(), kind="stable")
    signs = 0
    for half in (order[time.iloc[order] <= middle], order[time.iloc[order] >= middle]):
        t, rest = _residuals(np.c_[time, y][half], others[half]).T
        if len(half) >= _MIN_ROWS / 2 and t.std() > 1e-6 * time.std() and rest.std() > 1e-6 * y.std():
            r = np.corrcoef(t, rest)[0, 1]
            errors = _residuals(rest, t[:, None])
            # Errors that are correlated from row to row reduce the effective number of rows.
            serial = max(0, errors[1:] @ errors[:-1] / (errors @ errors or 1))
            rows = max(_MIN_INDEPENDENT, (len(half) - others.shape[1]) * (1 - serial) / (1 + serial))
            signs += np.sign(r) * (r**2 * rows > _STANDARD_ERRORS**2 * (1 - r**2))
    return abs(signs) == 2


def _residuals(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the residuals of a linear regression of `values` on `x`."""
    x = np.c_[(x - x.mean(axis=0)) / np.where(np.ptp(x, axis=0), x.std(axis=0), np.inf), np.ones(len(x))]
    return values - x @ np.linalg.lstsq(x, values, rcond=1e-6)[0]
