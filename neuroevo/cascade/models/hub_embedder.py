"""Running a sentence-transformers model, with its pooling, without that library."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.cascade.models.hub_text import OWN_COLLATE
from neuroevo.core.errors import InputError

POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}  # by their older names
STEPS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])


class Embedder(nn.Module):
    """Maps texts that are padded on the right to `[N, size]` vectors."""

    def __init__(self, body: Any, pooling: str, normalises: bool) -> None:
        super().__init__()
        if getattr(body, "pooler", None) is not None:
            body.pooler = None  # nothing reads its result, and many checkpoints lack its weights
        self.body = body
        self.pooling = pooling
        self.normalises = normalises

    def forward(self, **batch: Tensor) -> Tensor:
        states = self.body(**batch)[0]
        real = batch["attention_mask"][..., None].to(states.dtype)
        if self.pooling == "mean":
            vectors = (states * real).sum(1) / real.sum(1).clamp(min=1)
        elif self.pooling == "max":
            vectors = torch.where(real > 0, states, -torch.inf).amax(1)
        elif self.pooling == "lasttoken":
            vectors = (states * (real.cumsum(1) == real.sum(1, True)) * real).sum(1)
        else:
            vectors = states[:, 0]
        return F.normalize(vectors) if self.normalises else vectors


def embedder_settings(source: str, read: Callable[[str], Any]) -> tuple[dict[str, Any], int | None]:
    """Return the arguments of `Embedder` after the first, and the most tokens of a text if there is a limit.

    `read` returns the contents of one of the model's JSON files, or None if there is no such file.
    """

    def refusal(cause: str) -> InputError:
        return InputError(f"{source} is a sentence-transformers model that {cause}. {OWN_COLLATE}")

    modules = read("modules.json")
    steps = [module["type"].rpartition(".")[2] for module in modules]
    if steps not in STEPS or modules[0]["path"]:
        raise refusal(f"has the steps {', '.join(steps)}, and only {', '.join(STEPS[-1])} can be run here")
    config = read(f"{modules[1]['path']}/config.json") or {}
    older = [
        key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
    ]
    stated = config.get("pooling_mode") or older
    poolings = [POOLINGS.get(name, name) for name in ([stated] if isinstance(stated, str) else stated)]
    if len(poolings) != 1 or poolings[0] not in (*POOLINGS.values(), "lasttoken"):
        raise refusal(f"pools by {' and '.join(poolings) or 'no known rule'}")
    text = read("sentence_bert_config.json") or {}
    if text.get("do_lower_case") or (read("config_sentence_transformers.json") or {}).get(
        "default_prompt_name"
    ):
        raise refusal("changes each text before it is tokenised")
    return {"pooling": poolings[0], "normalises": "Normalize" in steps}, text.get("max_seq_length")
