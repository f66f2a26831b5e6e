"""Reading a dataset as a `Log`: each row as the user's model takes it, and none left out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.data.items import Collate, Collation, as_tensors, check_order
from neuroevo.data.labels import Labels, class_names
from neuroevo.data.loading import Loaded, Loader
from neuroevo.data.log import Log
from neuroevo.data.preprocessors import Preprocessor
from neuroevo.data.store import Store

TRIED_ROWS = 64
CHECKED_ROWS = 8  # on which a hub model is compared with its library, besides the shortest and the longest


def read_log(loader: Loader, prepared: Callable[[Any], Any], collate: Collate, store: Store | None) -> Loaded:
    """Each input is `prepared` once and kept in `store` or, without one, prepared whenever it is fetched."""
    labels = []

    def read(row: int) -> tuple[Any, Any]:
        with loader.naming(row):
            x, label = loader.pair(loader.items[row])
            return prepared(x), label

    def alone(row: int) -> Batch:
        x, label = read(row)
        labels.append(label)
        if store is not None:
            store.add(x, lambda row: read(row)[0])
        return collate([x])

    def fetch(rows: np.ndarray) -> Batch:
        return collate([read(row)[0] if store is None else store[row] for row in rows.tolist()])

    return _loaded(loader, Log.read(fetch, len(loader.items), alone), labels)


def read_preprocessed(loader: Loader, preprocessor: Preprocessor, store: Store) -> Loaded:
    """Read texts or images through a hub model's `preprocessor`, and check the model on some of them."""
    loaded = read_log(loader, preprocessor.prepared, preprocessor.collate, store)
    if check := loader.purpose.check:
        log = loaded.x
        assert isinstance(log, Log)
        spread = np.linspace(0, len(log) - 1, CHECKED_ROWS).astype(int)
        rows = np.union1d(spread, [log.sizes.argmin(), log.sizes.argmax()]).tolist()
        check([loader.parts_of(loader.items[row])[0] for row in rows])
    return loaded


def read_collated(loader: Loader, collate_fn: Collate, store: Store) -> Loaded:
    """`collate_fn` gets copies of the items, as it may change them."""
    count = len(loader.items)

    def read(row: int) -> Any:
        with loader.naming(row):
            return loader.items[row]

    for row in range(count):
        store.add(read(row), read)
    tried = np.unique(np.linspace(0, count - 1, TRIED_ROWS).astype(int))
    collation, labels = Collation(collate_fn, [store[row] for row in tried.tolist()]), []

    def alone(row: int) -> Batch:
        item = store[row]
        with loader.naming(row):
            own = loader.parts_of(item)[1]
            batch, label = collation.with_labels([item])
            labels.append(loader.label(own if label is None else label))
        return batch

    def fetch(rows: np.ndarray) -> Batch:
        return collation([store[row] for row in rows.tolist()])

    log = Log.read(fetch, count, alone)
    check_order(fetch, np.append(tried, [log.sizes.argmin(), log.sizes.argmax()]))
    return _loaded(loader, log, labels)


def untouched(first: Any) -> Callable[[Any], Batch]:
    """What prepares inputs for `stacked`, which needs them all to be like the `first`."""

    def shapes(x: Batch) -> dict[str, list[int]]:
        return {name: list(one.shape) for name, one in tensors_of(x).items()}

    def prepared(x: Any) -> Batch:
        if (own := shapes(x := as_tensors(x))) != expected:
            found, others = (next(iter(one.values())) if len(one) == 1 else one for one in (own, expected))
            raise InputError(
                f"its input has the shape {found}, but others have {others}. Give a collate_fn that pads them"
            )
        return x

    expected = shapes(as_tensors(first))
    return prepared


def _loaded(loader: Loader, log: Log, labels: list[Any]) -> Loaded:
    return Loaded(log, Labels(labels, class_names(loader.dataset, range(len(log)))), log.positions, len(log))
