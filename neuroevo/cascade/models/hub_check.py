"""Checking that a hub model gives the same logits in a cascade as in its own library, one input at a time."""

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
from neuroevo.data.preprocessors import Tokenizer, extra, texts_in

# Rounding may change a logit by the sum of these two shares.
SHARE_OF_SPREAD = 1e-2  # of the logits' spread over the inputs
SHARE_OF_LARGEST = 1e-3  # of the largest logit
MAX_PADDED_TOKENS = 4096  # the most tokens in one batch of the comparison
ODD_WORDS = "It's a Test, naïve as it is."

Reference = Callable[[Any], Tensor]  # returns the library's logits for one input


@torch.no_grad()
def check_against_library(name: str, inputs: Sequence[Any]) -> None:
    """Refuse the model `name` unless the saved preprocessor and batching give its library's logits.

    Args:
        name: As in `fallback.name`.
        inputs: Some texts, pairs of texts, queries with their documents, image paths or PIL images of the
            log. Texts that are empty or hold
            special tokens are added, as the cascade may meet them later.
    """
    loaded = hub.pretrained(name)
    with torch.random.fork_rng(devices=[]), hub.quiet(loaded.recipe["library"]):
        reference, odd_inputs = _reference(hub.source_of(name), loaded)
        expected = []
        errors = []
        for item in [*map(_as_pair, inputs), *odd_inputs]:
            try:
                expected.append((item, reference(item)))
            except Exception as error:  # such as an empty text for GPT-2; the library has no answer to match
                raise_if_transient(error)
                errors.append(error)
        if not expected:
            raise InputError(f"{name} fails on these inputs in its own library: {one_line(errors[0])}.")
        _compare(name, loaded, expected)


def _as_pair(item: Any) -> Any:
    """Return a query with its first document, and any other input as it is."""
    return (item[0], item[1][0]) if isinstance(item, tuple) and isinstance(item[-1], list) else item


def _compare(name: str, loaded: hub.Pretrained, expected: list[tuple[Any, Tensor]]) -> None:
    """Raise an InputError unless batches of the inputs give their `expected` logits."""
    wanted = torch.cat(
        [logits.reshape(-1, logits.shape[-1]) for _, logits in expected]
    )  # a tagger's by token
    tolerance = SHARE_OF_SPREAD * wanted.std(0, correction=0).max() + SHARE_OF_LARGEST * wanted.abs().max()
    rows = [loaded.preprocessor.prepared(item) for item, _ in expected]

    def first_difference(indices: list[int]) -> int | None:
        try:
            batch = loaded.preprocessor.collate([rows[index] for index in indices])
            outputs = loaded.model(batch) if isinstance(batch, Tensor) else loaded.model(**batch)
        except Exception as error:  # both libraries raise many kinds
            raise_if_transient(error)
            raise InputError(
                f"{name} fails on a batch of inputs: {one_line(error)}. {OWN_COLLATE}"
            ) from error
        for index, found in zip(indices, picked(outputs, None, FALLBACK), strict=True):
            own = expected[index][1]
            if len(found) < len(own) or (found[: len(own)] - own).abs().max() > tolerance:
                return index
        return None

    for indices in _batches(rows, isinstance(loaded.preprocessor, Tokenizer)):
        if (index := first_difference(indices)) is None:
            continue
        if first_difference([index]) is None:
            cause = "its scores depend on the other inputs of a batch"
        else:
            cause = "its tokenizer or image processor has a step that cannot be saved"
        raise InputError(
            f"{name} would answer {expected[index][0]!r:.60} differently here than in "
            f"{loaded.recipe['library']}, as {cause}. {OWN_COLLATE}"
        )


def _batches(rows: list[Any], are_tokens: bool) -> list[list[int]]:
    """Divide the indices of `rows` into batches. Each batch of texts has the shortest, so it is padded."""
    if not are_tokens:
        return [list(range(len(rows)))]
    shortest, *others = sorted(range(len(rows)), key=lambda index: len(rows[index][0]))
    batches = [[shortest]]
    for index in others:
        if (len(batches[-1]) + 1) * len(rows[index][0]) > MAX_PADDED_TOKENS:
            batches.append([shortest])
        batches[-1].append(index)
    return batches


def _reference(source: str, loaded: hub.Pretrained) -> tuple[Reference, list[str]]:
    """Return a function that gives the library's own logits, and some unusual inputs to try as well."""
    if loaded.recipe["library"] == "timm":
        return _timm_reference(loaded.model), []
    transformers = extra("transformers")
    model = hub.unmodified(source)
    if loaded.preprocessor.reads == "images":
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        images = transformers.ImageClassificationPipeline(model, image_processor=processor, device="cpu")
        return lambda item: images.forward(images.preprocess(_decoded(item)))["logits"][0], []

    tokenizer = library_tokenizer(source)
    tokenizer.model_max_length = loaded.recipe.get("max_tokens") or tokenizer.model_max_length
    limit = token_limit(tokenizer, model)

    def of_tokens(item: Any) -> Tensor:
        first, second = texts_in(item)
        batch = tokenizer(
            first, second or None, truncation=bool(limit), max_length=limit, return_tensors="pt"
        )
        batch = {name: batch[name] for name in loaded.preprocessor.names}  # type: ignore[attr-defined]
        return picked(hub.as_in_run(loaded.recipe, model)(**batch), None, FALLBACK)[0]

    if loaded.recipe["head"] != "SequenceClassification":
        return of_tokens, ["", ODD_WORDS]
    texts = transformers.TextClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")

    def logits_of(item: Any) -> Tensor:
        text = item if isinstance(item, str) else {"text": item[0], "text_pair": item[1]}
        return texts.forward(texts.preprocess(text, truncation=bool(limit), max_length=limit))["logits"][0]

    special = list(
        filter(None, dict.fromkeys([tokenizer.pad_token, tokenizer.eos_token, tokenizer.sep_token]))
    )
    return logits_of, ["", ODD_WORDS, *(f"{token} one {token}" for token in special)]


def _timm_reference(model: Any) -> Reference:
    data = extra("timm.data")
    config = data.resolve_model_data_config(model)
    transform = data.create_transform(**config)
    mode = "L" if config["input_size"][0] == 1 else "RGB"
    return lambda item: model(transform(_decoded(item, mode))[None])[0]


def _decoded(item: Any, mode: str = "RGB") -> Any:
    """Open an image here, because the pipeline would treat some file names as URLs and fetch them."""
    from PIL import ImageOps  # only images need Pillow

    from neuroevo.data.images import opened

    with opened(item) as image:
        return ImageOps.exif_transpose(image).convert(mode)
