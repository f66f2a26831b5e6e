"""Making a transformers text classifier answer each row of a padded batch as it answers that row alone.

Many classifiers choose the position to pool by comparing `input_ids` with a token in their config. A decoder
takes the last token that is not its `pad_token_id`. BART and T5 take the last EOS token, and need equally
many of those in every row. So the classifier gets altered ids, in which that search finds the right position,
and a hook gives its base model the real ids.
"""

import copy
import inspect
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

HIDDEN = -1  # replaces a token that the classifier must not find; no vocabulary has this id


def for_batches(model: Any, *, refill: bool = False, one_by_one: bool = False) -> Any:
    """Return `model` if it needs no change, or else a new module that shares its weights.

    Args:
        model: A transformers sequence classifier.
        refill: Whether the tokenizer pads with a different token from the one in the config, which may have
            none.
        one_by_one: Whether padding changes the scores in any case, so that each row must run alone.
    """
    forward = getattr(vars(model).get("forward"), "func", None)
    is_changed = forward in (_row_by_row, _with_one_eos, _with_own_padding)
    if is_changed or not (refill or one_by_one or _pools_last_eos(model)):
        return model
    weights = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    model = copy.deepcopy(model, weights)
    if one_by_one:
        model.forward = partial(_row_by_row, model)
    elif _pools_last_eos(model):
        model.forward = partial(_with_one_eos, model, refill)
        _reveal_to_body(model, model.config.eos_token_id)
    else:
        model.forward = partial(_with_own_padding, model)
        config = model.config.get_text_config()
        if config.pad_token_id is None or config.pad_token_id < 0:
            config.pad_token_id = HIDDEN
            _reveal_to_body(model, 0)
    return model


def _pools_last_eos(model: Any) -> bool:
    return model.config.is_encoder_decoder and hasattr(model, "classification_head")


def _own_padding(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Return `input_ids` padded with the token that the model's config names."""
    return input_ids.masked_fill(attention_mask == 0, model.config.get_text_config().pad_token_id)


def _with_own_padding(model: Any, input_ids: Tensor, attention_mask: Tensor, **others: Any) -> Any:
    input_ids = _own_padding(model, input_ids, attention_mask)
    return type(model).forward(model, input_ids=input_ids, attention_mask=attention_mask, **others)


def _with_one_eos(model: Any, refill: bool, input_ids: Tensor, attention_mask: Tensor, **others: Any) -> Any:
    """Run the model with every EOS token hidden, except the last real one of each row."""
    if refill:
        input_ids = _own_padding(model, input_ids, attention_mask)
    is_eos = input_ids == model.config.eos_token_id
    seen = (is_eos & (attention_mask != 0)).cumsum(1)
    is_last = (seen == seen[:, -1:]) & (attention_mask != 0)
    input_ids = input_ids.masked_fill(is_eos & ~is_last, HIDDEN)
    return type(model).forward(model, input_ids=input_ids, attention_mask=attention_mask, **others)


def _reveal_to_body(model: Any, token: int) -> None:
    """Make the base model get `token` wherever the classifier gets HIDDEN."""
    model.base_model.register_forward_pre_hook(partial(_revealed, token), with_kwargs=True)


def _revealed(token: int, body: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    def real(ids: Tensor) -> Tensor:
        return ids.masked_fill(ids == HIDDEN, token)

    names = [name for name in ("input_ids", "decoder_input_ids") if kwargs.get(name) is not None]
    return (*map(real, args[:1]), *args[1:]), kwargs | {name: real(kwargs[name]) for name in names}


def _row_by_row(model: Any, **batch: Tensor) -> dict[str, Tensor]:
    """Run the model on each row alone, without its padding."""
    if torch.compiler.is_exporting():
        raise ValueError("padding changes this model's scores, so it runs on one text at a time")
    forward = type(model).forward
    names = [name for name in batch if name in inspect.signature(forward).parameters]
    logits = []
    for row, real in enumerate(batch["attention_mask"] != 0):
        alone = {name: batch[name][row, real][None] for name in names}
        logits.append(forward(model, **alone).logits)
    return {"logits": torch.cat(logits)}
