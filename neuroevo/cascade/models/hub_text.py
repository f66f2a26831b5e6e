"""A transformers tokenizer in the form that is saved with a cascade, and the padding that suits its model."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from neuroevo.cascade.models.hub_batching import for_batches
from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.preprocessors import TOKEN_TENSORS, Tokenizer, extra

UNLIMITED = 10**9  # a tokenizer that knows no limit states a larger one
LONGEST_WITHOUT_TABLE = 4096  # tokens; attention's memory grows with their square
TRIED_LENGTHS = (1, 2, 5, 11, 24)  # in tokens, of the made-up texts on which a way of padding is tried
ROUNDING = 1e-4  # as a share of the largest logit
OWN_COLLATE = "Load the model yourself, and pass it to fit_cascade with a collate_fn."


def library_tokenizer(source: str) -> Any:
    """Load the model's tokenizer as transformers does."""
    own = extra("transformers").AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(own) <= len(own.all_special_ids) + 1:  # which is what transformers makes of missing files
        raise InputError(f"{source} has no tokenizer. Save it there too, with tokenizer.save_pretrained.")
    if not hasattr(own, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer of {source} is written in Python, and cannot be saved. {OWN_COLLATE}"
        )
    return own


def token_limit(own: Any, model: Any) -> int | None:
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
            positions -= padding + 1  # RoBERTa and its kin number their positions from past that token
    limit = min(own.model_max_length, positions)
    return limit if limit < UNLIMITED else None


def tokenizer_for(own: Any, model: Any) -> tuple[Tokenizer, dict[str, bool]]:
    """Return the tokenizer to save, and the arguments of `for_batches` that go with it.

    Padding goes on the tokenizer's side or else on the other, whichever leaves the scores as they are. If
    neither does, the model will run on one row at a time.
    """
    tokenizer = _saved_form(own, model)
    batching = {
        "refill": tokenizer.padding[0] != getattr(model.config.get_text_config(), "pad_token_id", None)
    }
    if "attention_mask" in tokenizer.names:
        trial = for_batches(model, **batching)
        rows = [tokenizer.prepared(text) for text in _made_up_texts(own, model)]
        for pads_left in (tokenizer.pads_left, not tokenizer.pads_left):
            candidate = replace(tokenizer, pads_left=pads_left)
            if _ignores_padding(trial, candidate, rows):
                return candidate, batching
    names = list(dict.fromkeys([*tokenizer.names, "attention_mask"]))
    return replace(tokenizer, names=names), {"one_by_one": True}


def _vocabulary_size(own: Any, model: Any) -> int:
    """A token that was added to the tokenizer alone has no embedding."""
    return min(len(own), model.config.get_text_config().vocab_size)


def _saved_form(own: Any, model: Any) -> Tokenizer:
    backend = extra("tokenizers").Tokenizer.from_str(own.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    if limit := token_limit(own, model):
        backend.enable_truncation(limit, direction=own.truncation_side)
    config_padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    choices = (own.pad_token_id, config_padding, own.eos_token_id, 0)
    padding = next(
        token for token in choices if token is not None and 0 <= token < _vocabulary_size(own, model)
    )
    taken = inspect.signature(model.forward).parameters
    given = {*own.model_input_names, "input_ids", "attention_mask"}
    return Tokenizer(
        backend.to_str(),
        [name for name in TOKEN_TENSORS if name in given and name in taken],
        [padding, own.pad_token_type_id],
        own.padding_side == "left",
        own.split_special_tokens,
    )


def _made_up_texts(own: Any, model: Any) -> list[str]:
    rng = np.random.default_rng(0)
    ordinary = np.setdiff1d(np.arange(_vocabulary_size(own, model)), own.all_special_ids)
    return [own.decode(rng.choice(ordinary, length).tolist()) for length in TRIED_LENGTHS]


@torch.no_grad()
def _ignores_padding(model: Any, tokenizer: Tokenizer, rows: list[Any]) -> bool:
    with tolerating_errors():  # the rows may still run one at a time
        alone = torch.cat([model(**tokenizer.collate([row])).logits for row in rows])
        together = model(**tokenizer.collate(rows)).logits
        return bool((together - alone).abs().max() <= ROUNDING * alone.abs().max())
    return False
