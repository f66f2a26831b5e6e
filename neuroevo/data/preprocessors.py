"""Turning a text or an image into the input of a hub model. The preprocessor is saved with the cascade."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from neuroevo.core.batches import Array, Batch, as_array, as_tensors
from neuroevo.core.errors import InputError
from neuroevo.data.document_batches import by_query

MAX_CHARACTERS = 1_000_000  # the limit for one text, which is tokenised whole before it is truncated
LONG_PAIR = 10_000  # a pair with more characters is truncated text by text
MAX_DOCUMENTS = 10_000  # of one query
TOKEN_TENSORS = ("input_ids", "token_type_ids", "attention_mask")


def extra(name: str) -> Any:
    """Import a library that only hub models need, or raise an InputError that says how to install it."""
    try:
        return import_module(name)
    except ImportError:
        library = name.partition(".")[0]
        raise InputError(
            f"This hub model needs {library}, which is not installed. Install it: pip install {library}"
        ) from None


@dataclass(frozen=True)
class Preprocessor:
    """Turns raw items into a model's batch, in two steps: `prepared` for each item, and `collate`."""

    reads: ClassVar[str]  # "text" or "images"

    def prepared(self, item: Any) -> Any:
        """Convert one text or image. This is the expensive step, so it is done once for each row."""
        raise NotImplementedError

    def collate(self, rows: Sequence[Any]) -> Batch:
        """Join results of `prepared` into one batch."""
        return as_tensors(self.stacked(rows))

    def stacked(self, rows: Sequence[Any]) -> Batch:
        """Return what `collate` does, as NumPy arrays."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **asdict(self)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Preprocessor":
        """Rebuild the tokenizer or image transform that `to_json` described."""
        return KINDS[data["kind"]](**{key: value for key, value in data.items() if key != "kind"})

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)  # leaves out the library's cached objects, which may not be picklable


@dataclass(frozen=True)
class Tokenizer(Preprocessor):
    """A saved tokenizer. It needs only the tokenizers library, which is faster than transformers."""

    definition: str  # the content of tokenizer.json, set to truncate at the model's limit
    names: Sequence[str]  # the names of the tensors that the model takes
    padding: Sequence[int]  # the values that pad the token ids and the token types
    pads_left: bool
    splits_special: bool = False  # whether "[SEP]" in a text is ordinary text
    # The column, or the two, that the run read its texts from. They are the default for later files.
    columns: Sequence[str] = field(default=(), compare=False)

    reads = "text"

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = extra("tokenizers").Tokenizer.from_str(self.definition)
        tokenizer.encode_special_tokens = self.splits_special
        return tokenizer

    @cached_property
    def _untruncated(self) -> Any:
        tokenizer = replace(self)._tokenizer
        tokenizer.no_truncation()
        return tokenizer

    def _encoded(self, first: str, second: str) -> Any:
        tokenizer = self._tokenizer
        is_long_pair = second and len(first) + len(second) > LONG_PAIR
        if not (is_long_pair and (limit := tokenizer.truncation) and tokenizer.post_processor):
            return tokenizer.encode(first, second or None)  # as transformers, drop an empty second
        # The library would pair each cut-off window of one text with each of the other, and take gigabytes.
        parts = [self._untruncated.encode(text, add_special_tokens=False) for text in (first, second)]
        shorter = min(map(len, parts))
        for part in parts:
            kept = limit["max_length"] + (len(part) > shorter)  # the longer text gets any odd token
            for size in (kept + 1, kept):  # the second cut drops the windows of the first
                part.truncate(size, direction=limit["direction"])
        return tokenizer.post_process(*parts)

    def prepared(self, item: Any) -> tuple[list[int], list[int]]:
        """Return the token ids and token types of a text, or of a pair of texts."""
        first, second = texts_in(item)
        if (length := len(first) + len(second)) > MAX_CHARACTERS:
            raise InputError(f"A text has {length:,} characters, and the limit is {MAX_CHARACTERS:,}.")
        try:
            found = self._encoded(first, second)
        except TypeError:
            raise InputError(f"The text {item!r:.40} is not valid Unicode.") from None
        return found.ids or [self.padding[0]], found.type_ids or [self.padding[1]]

    def stacked(self, rows: Sequence[tuple[list[int], list[int]]]) -> dict[str, np.ndarray]:
        """Pad the rows to the longest, and return the `[N, tokens]` tensors that the model takes."""
        longest = max(len(ids) for ids, _ in rows)
        all_ids = np.full((len(rows), longest), self.padding[0], np.int64)
        all_types = np.full_like(all_ids, self.padding[1])
        mask = np.zeros_like(all_ids)
        for row, (ids, types) in enumerate(rows):
            real = slice(longest - len(ids), None) if self.pads_left else slice(len(ids))
            all_ids[row, real] = ids
            all_types[row, real] = types
            mask[row, real] = 1
        arrays = dict(zip(TOKEN_TENSORS, (all_ids, all_types, mask), strict=True))
        return {name: arrays[name] for name in self.names}

    def size_of(self, row: Any) -> tuple[int, int]:
        """Return the number of texts in a result of `prepared`, and the tokens of the longest."""
        return 1, len(row[0])


@dataclass(frozen=True)
class QueryTokenizer(Tokenizer):
    """The tokenizer of a reranker. Its item is a query and its documents, and it pairs it with each."""

    def prepared(self, item: Any) -> Any:
        query, documents = item
        if len(documents) > MAX_DOCUMENTS:
            raise InputError(f"A query has {len(documents):,} documents, and the limit is {MAX_DOCUMENTS:,}.")
        return [Tokenizer.prepared(self, (query, document)) for document in documents]

    def stacked(self, rows: Sequence[Any]) -> dict[str, np.ndarray]:
        """Return `[N, documents, tokens]` tensors. They are all zero where a query has fewer documents."""
        pairs = super().stacked([pair for row in rows for pair in row])
        counts = np.array(list(map(len, rows)))
        present = np.arange(counts.max()) < counts[:, None]
        return {name: by_query(array, present, 0) for name, array in pairs.items()}

    def size_of(self, row: Any) -> tuple[int, int]:
        return len(row), max(len(ids) for ids, _ in row)


def texts_in(item: Any) -> tuple[str, str]:
    """Return both texts of a pair, or a single text and an empty one. Anything else is refused."""
    if isinstance(item, str):
        return item, ""
    parts = list(item) if isinstance(item, tuple | list) else [item]
    for part in parts:
        if part is None or type(part).__name__ == "NAType" or (isinstance(part, float) and math.isnan(part)):
            raise InputError(f"A text is missing ({part}). Leave that row out, or give an empty string.")
        if not isinstance(part, str):
            raise InputError(f"This model reads text, not a {type(part).__name__} such as {part!r:.40}.")
    if len(parts) not in (1, 2):
        raise InputError(f"This model reads a text or a pair of texts, not {len(parts)} texts at once.")
    return parts[0], "".join(parts[1:])


@dataclass(frozen=True)
class ImageTransform(Preprocessor):
    """The resizing and normalisation that an image model of timm or transformers expects."""

    library: str  # timm or transformers; in a bundle, pillow
    config: dict[
        str, Any
    ]  # timm's data config, the class and settings of a transformers processor, or an `ImageRecipe`

    reads = "images"

    @cached_property
    def _transform(self) -> Callable[[Any], Array]:
        if self.library == "pillow":
            from neuroevo.data.image_recipe import ImageRecipe

            return ImageRecipe(**self.config).applied_to
        if self.library == "timm":
            keys = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
            return extra("timm.data").create_transform(**{key: self.config[key] for key in keys})
        transformers = extra("transformers")
        kind = getattr(transformers, self.config["class"])
        if not issubclass(kind, transformers.ImageProcessingMixin):
            raise InputError(f"{self.config['class']} is not an image processor.")
        processor = kind.from_dict(json.loads(self.config["settings"]))
        return lambda image: processor(image, return_tensors="pt")["pixel_values"][0].float()

    def prepared(self, item: Any) -> Array:
        """Return the `[channels, height, width]` input for a PIL image, or a file's path or content."""
        from neuroevo.data.images import SUFFIXES, converted, opened  # only images need Pillow

        channels = self.config["input_size"][0]
        if isinstance(item, str) and not item.lower().endswith(tuple(SUFFIXES)):
            raise InputError(f"This model reads images, and {item!r:.40} is not the path of one.")
        with opened(item) as image:
            return self._transform(converted(image, channels))

    def stacked(self, rows: Sequence[Array]) -> np.ndarray:
        if len(shapes := {tuple(row.shape) for row in rows}) > 1:
            raise InputError(
                f"This model's image processor gives images of several shapes, such as {min(shapes)} and "
                f"{max(shapes)}, which cannot share a batch. Resize the images to one size first."
            )
        return np.stack(list(map(as_array, rows)))


KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Tokenizer, QueryTokenizer, ImageTransform)}
