"""A hub model's own way from a text or an image to its input. It is saved with the cascade."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import Batch
from neuroevo.core.errors import InputError

MAX_CHARACTERS = 1_000_000  # of one text; it is tokenised whole, and only then truncated


def extra(name: str) -> Any:
    """A library that only hub models need."""
    try:
        return import_module(name)
    except ImportError:
        library = name.partition(".")[0]
        raise InputError(
            f"This hub model needs {library}, which is not installed. Install it: pip install {library}"
        ) from None


@dataclass(frozen=True)
class Preprocessor:
    reads: ClassVar[str]  # for messages

    def prepared(self, item: Any) -> Any:
        """The costly part, which is done once for each row."""
        raise NotImplementedError

    def collate(self, rows: Sequence[Any]) -> Batch:
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **asdict(self)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Preprocessor":
        return KINDS[data["kind"]](**{key: value for key, value in data.items() if key != "kind"})

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)  # without what it built, which may not be picklable


@dataclass(frozen=True)
class Tokenizer(Preprocessor):
    """It needs only the tokenizers library, and spares each call the checks that transformers makes."""

    definition: str  # tokenizer.json, with the truncation to the model's limit
    names: Sequence[str]  # of the tensors that the model takes
    padding: Sequence[int]  # for the tokens, and for their types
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

    def prepared(self, item: Any) -> tuple[list[int], list[int]]:
        """The token ids and token types of a text, or of a pair of texts."""
        first, second = texts_in(item)
        if (length := len(first) + len(second)) > MAX_CHARACTERS:
            raise InputError(f"A text has {length:,} characters, and the limit is {MAX_CHARACTERS:,}.")
        try:
            found = self._tokenizer.encode(first, second or None)  # transformers too drops an empty second
        except TypeError:
            raise InputError(f"The text {item!r:.40} is not valid Unicode.") from None
        return found.ids or [self.padding[0]], found.type_ids or [self.padding[1]]

    def collate(self, rows: Sequence[tuple[list[int], list[int]]]) -> dict[str, Tensor]:
        longest = max(len(ids) for ids, _ in rows)
        planes = np.empty((3, len(rows), longest), np.int64)
        planes[0], planes[1], planes[2] = *self.padding, 0
        for row, (ids, types) in enumerate(rows):
            own = slice(longest - len(ids), None) if self.pads_left else slice(len(ids))
            planes[0, row, own], planes[1, row, own], planes[2, row, own] = ids, types, 1
        return {name: torch.from_numpy(planes[TOKEN_TENSORS.index(name)]) for name in self.names}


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


TOKEN_TENSORS = ("input_ids", "token_type_ids", "attention_mask")


@dataclass(frozen=True)
class ImageTransform(Preprocessor):
    library: str  # timm or transformers
    config: dict[str, Any]

    reads = "images"

    @cached_property
    def _transform(self) -> Callable[[Any], Tensor]:
        if self.library == "timm":
            keys = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
            return extra("timm.data").create_transform(**{key: self.config[key] for key in keys})
        transformers = extra("transformers")
        kind = getattr(transformers, self.config["class"])
        if not issubclass(kind, transformers.ImageProcessingMixin):
            raise InputError(f"{self.config['class']} is not an image processor.")
        processor = kind.from_dict(json.loads(self.config["settings"]))
        return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]

    def prepared(self, item: Any) -> Tensor:
        from neuroevo.data.images import SUFFIXES, converted, opened  # only images need Pillow

        channels = self.config["input_size"][0]
        if isinstance(item, str) and not item.lower().endswith(tuple(SUFFIXES)):
            raise InputError(f"This model reads images, and {item!r:.40} is not the path of one.")
        with opened(item) as image:
            return self._transform(converted(image, channels)).float()

    def collate(self, rows: Sequence[Tensor]) -> Tensor:
        if len(shapes := {tuple(row.shape) for row in rows}) > 1:
            raise InputError(
                f"This model's image processor gives images of several shapes, such as {min(shapes)} and "
                f"{max(shapes)}, which cannot share a batch. Resize the images to one size first."
            )
        return torch.stack(list(rows))


KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Tokenizer, ImageTransform)}
