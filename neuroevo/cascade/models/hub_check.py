"""Comparing a hub model, as a cascade runs it, with its own library on one input at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from neuroevo.cascade.models import hub
from neuroevo.cascade.models.hub_text import OWN_COLLATE, library_tokenizer, token_limit
from neuroevo.cascade.models.reading import picked
from neuroevo.cascade.models.settings import FALLBACK
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.preprocessors import Tokenizer, extra

# What rounding may change in a logit: as shares of their spread over the inputs, and of the largest.
OF_SPREAD, OF_LARGEST = 1e-2, 1e-3
MOST_PADDED_TOKENS = 4096  # in a batch of the comparison
ODD_WORDS = "It's a Test, naïve as it is."

Reference = Callable[[Any], Tensor]  # from an input to its logits


@torch.no_grad()
def check_against_library(name: str, inputs: Sequence[Any]) -> None:
    """Refuse the model `name` unless our preprocessing and batching give its library's logits.

    Args:
        name: as in `fallback.name`.
        inputs: some texts, pairs of texts, image paths or PIL images of the log. Texts that are empty or hold
            special tokens are added, as the cascade may meet them later.
    """
    ours = hub.pretrained(name)
    with torch.random.fork_rng(devices=[]), hub.quiet(ours.recipe["library"]):
        reference, odd_inputs = _reference(hub.source_of(name), ours)
        expected, errors = [], []
        for item in [*inputs, *odd_inputs]:
            try:
                expected.append((item, reference(item)))
            except Exception as error:  # such as an empty text for GPT-2; the library has no answer to match
                raise_if_transient(error)
                errors.append(error)
        if not expected:
            raise InputError(f"{name} fails on these inputs in its own library: {one_line(errors[0])}.")
        _compare(name, ours, expected)


def _compare(name: str, ours: hub.Pretrained, expected: list[tuple[Any, Tensor]]) -> None:
    wanted = torch.stack([logits for _, logits in expected])
    tolerance = OF_SPREAD * wanted.std(0, correction=0).max() + OF_LARGEST * wanted.abs().max()
    rows = [ours.preprocessor.prepared(item) for item, _ in expected]

    def first_difference(places: list[int]) -> int | None:
        try:
            batch = ours.preprocessor.collate([rows[place] for place in places])
            outputs = ours.model(batch) if isinstance(batch, Tensor) else ours.model(**batch)
        except Exception as error:  # both libraries raise many kinds
            raise_if_transient(error)
            raise InputError(
                f"{name} fails on a batch of inputs: {one_line(error)}. {OWN_COLLATE}"
            ) from error
        gaps = (picked(outputs, None, FALLBACK) - wanted[places]).abs().amax(1)
        return next((place for place, gap in zip(places, gaps, strict=True) if gap > tolerance), None)

    for places in _batches(rows, isinstance(ours.preprocessor, Tokenizer)):
        if (place := first_difference(places)) is None:
            continue
        if first_difference([place]) is None:
            cause = "its scores depend on the other inputs of a batch"
        else:
            cause = "its tokenizer or image processor does more than can be saved of it"
        raise InputError(
            f"{name} would answer {expected[place][0]!r:.60} otherwise than it does in "
            f"{ours.recipe['library']}, as {cause}. {OWN_COLLATE}"
        )


def _batches(rows: list[Any], are_tokens: bool) -> list[list[int]]:
    """Each batch of texts includes the shortest, so that even the longest has a neighbour that is padded."""
    if not are_tokens:
        return [list(range(len(rows)))]
    shortest, *others = sorted(range(len(rows)), key=lambda place: len(rows[place][0]))
    batches = [[shortest]]
    for place in others:
        if (len(batches[-1]) + 1) * len(rows[place][0]) > MOST_PADDED_TOKENS:
            batches.append([shortest])
        batches[-1].append(place)
    return batches


def _reference(source: str, ours: hub.Pretrained) -> tuple[Reference, list[str]]:
    """The library's own answer, and the odd inputs to try as well."""
    if ours.recipe["library"] == "timm":
        return _timm_reference(ours.model), []
    transformers, model = extra("transformers"), hub.untouched(source)
    if ours.preprocessor.reads == "images":
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        images = transformers.ImageClassificationPipeline(model, image_processor=processor, device="cpu")
        return lambda item: images.forward(images.preprocess(_decoded(item)))["logits"][0], []

    own = library_tokenizer(source)
    texts = transformers.TextClassificationPipeline(model=model, tokenizer=own, device="cpu")
    limit = token_limit(own, model)

    def logits_of(item: Any) -> Tensor:
        text = item if isinstance(item, str) else {"text": item[0], "text_pair": item[1]}
        return texts.forward(texts.preprocess(text, truncation=bool(limit), max_length=limit))["logits"][0]

    special = list(filter(None, dict.fromkeys([own.pad_token, own.eos_token, own.sep_token])))
    return logits_of, ["", ODD_WORDS, *(f"{token} one {token}" for token in special)]


def _timm_reference(model: Any) -> Reference:
    data = extra("timm.data")
    config = data.resolve_model_data_config(model)
    transform, mode = data.create_transform(**config), "L" if config["input_size"][0] == 1 else "RGB"
    return lambda item: model(transform(_decoded(item, mode))[None])[0]


def _decoded(item: Any, mode: str = "RGB") -> Any:
    """Opened here, as the pipeline would take some names for addresses to fetch."""
    from PIL import ImageOps  # only images need Pillow

    from neuroevo.data.images import opened

    with opened(item) as image:
        return ImageOps.exif_transpose(image).convert(mode)
