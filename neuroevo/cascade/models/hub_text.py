"""Converting a transformers tokenizer to the form that a cascade saves, with padding that suits its model."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from neuroevo.cascade.models.hub_batching import for_batches
from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.preprocessors import TOKEN_TENSORS, Tokenizer, extra

UNLIMITED = 10**9  # a tokenizer without a length limit reports a number above this
LONGEST_WITHOUT_TABLE = 4096  # the token limit without a position table; attention's memory is quadratic
TRIED_LENGTHS = (1, 2, 5, 11, 24)  # the tokens in each of the made-up texts on which padding is tested
ROUNDING = 1e-4  # rounding may change a logit by this share of the largest one
OWN_COLLATE = "Load the model yourself, and pass it to fit_cascade with a collate_fn."


def library_tokenizer(source: str) -> Any:
    """Load the model's tokenizer as transformers does."""
    tokenizer = extra("transformers").AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if (
        len(tokenizer) <= len(tokenizer.all_special_ids) + 1
    ):  # which is what transformers makes of missing files
        raise InputError(f"{source} has no tokenizer. Save it there too, with tokenizer.save_pretrained.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer of {source} is written in Python, and cannot be saved. {OWN_COLLATE}"
        )
    return tokenizer


def token_limit(tokenizer: Any, model: Any) -> int | None:
    """Return the length to which a text is truncated: the tokenizer's limit, or the most the model takes."""
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or -1
    if positions <= 0:
        positions = UNLIMITED
    elif getattr(config, "rope_parameters", None) or not getattr(config, "position_biased_input", True):
        positions = max(positions, LONGEST_WITHOUT_TABLE)  # rotary and relative positions have no end
    else:
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            positions -= padding + 1  # models like RoBERTa start numbering positions after that index
    limit = min(tokenizer.model_max_length, positions)
    return limit if limit < UNLIMITED else None


def tokenizer_for(tokenizer: Any, model: Any) -> tuple[Tokenizer, dict[str, bool]]:
    """Return the tokenizer to save, and the arguments of `for_batches` that go with it.

    Padding goes on the tokenizer's side or else on the other, whichever leaves the scores as they are. If
    neither does, the model will run on one row at a time.
    """
    saved = _saved_form(tokenizer, model)
    batching = {"refill": saved.padding[0] != _config_padding(model)}
    if "attention_mask" in saved.names:
        trial = for_batches(model, **batching)
        rows = [saved.prepared(text) for text in _made_up_texts(tokenizer, model)]
        for pads_left in (saved.pads_left, not saved.pads_left):
            candidate = replace(saved, pads_left=pads_left)
            if _ignores_padding(trial, candidate, rows):
                return candidate, batching
    names = list(dict.fromkeys([*saved.names, "attention_mask"]))
    return replace(saved, names=names), {"one_by_one": True}


def padding_right(tokenizer: Any, model: Any) -> Tokenizer:
    """Return the tokenizer to save for a model that gives a result for each token."""
    return replace(_saved_form(tokenizer, model), pads_left=False)


def _config_padding(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def _vocabulary_size(tokenizer: Any, model: Any) -> int:
    """Return how many tokens both know. A token that only the tokenizer has gets no embedding."""
    return min(len(tokenizer), model.config.get_text_config().vocab_size)


def _saved_form(tokenizer: Any, model: Any) -> Tokenizer:
    backend = extra("tokenizers").Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    if limit := token_limit(tokenizer, model):
        backend.enable_truncation(limit, direction=tokenizer.truncation_side)
    choices = (tokenizer.pad_token_id, _config_padding(model), tokenizer.eos_token_id, 0)
    n_tokens = _vocabulary_size(tokenizer, model)
    padding = next(token for token in choices if token is not None and 0 <= token < n_tokens)
    taken = inspect.signature(model.forward).parameters
    given = {*tokenizer.model_input_names, "input_ids", "attention_mask"}
    return Tokenizer(
        backend.to_str(),
        [name for name in TOKEN_TENSORS if name in given and name in taken],
        [padding, tokenizer.pad_token_type_id],
        tokenizer.padding_side == "left",
        tokenizer.split_special_tokens,
    )


def _made_up_texts(tokenizer: Any, model: Any) -> list[str]:
    rng = np.random.default_rng(0)
    ordinary = np.setdiff1d(np.arange(_vocabulary_size(tokenizer, model)), tokenizer.all_special_ids)
    return [tokenizer.decode(rng.choice(ordinary, length).tolist()) for length in TRIED_LENGTHS]


@torch.no_grad()
def _ignores_padding(model: Any, saved: Tokenizer, rows: list[Any]) -> bool:
    """Return whether the model gives these `rows` the same logits in a padded batch as alone."""
    with tolerating_errors():  # the rows may still run one at a time
        alone = torch.cat([model(**saved.collate([row])).logits for row in rows])
        together = model(**saved.collate(rows)).logits
        return bool((together - alone).abs().max() <= ROUNDING * alone.abs().max())
    return False
