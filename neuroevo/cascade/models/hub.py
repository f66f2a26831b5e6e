"""Classifiers of transformers and timm, from the Hugging Face hub or a folder. No code comes with them."""

import inspect
import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from neuroevo.core.errors import InputError, one_line
from neuroevo.data.preprocessors import TOKEN_TENSORS, ImageTransform, Preprocessor, Tokenizer, extra

CONFIG = "config.json"
HEADS = {"text": "SequenceClassification", "images": "ImageClassification"}
# Entries of a transformers config that could name code to fetch and run.
CODE_KEYS = ("auto_map", "custom_pipelines", "_implementation", "_implementation_internal")
UNLIMITED = 10**9  # a tokenizer that knows no limit states a larger one
TRIED_TEXTS = ["It's a Test, naïve as it is.", "two"]


class Pretrained(NamedTuple):
    model: nn.Module
    preprocessor: Preprocessor
    classes: tuple[str, ...]
    recipe: dict[str, Any]  # for `untrained`


def pretrained(name: str) -> Pretrained:
    folder = Path(name).expanduser()
    source = str(folder) if folder.is_dir() else name
    config = _config(source)
    if "model_type" not in config and "architecture" not in config:
        raise InputError(f"The {CONFIG} of {name} is not that of a transformers or timm model.")
    try:
        with torch.random.fork_rng(devices=[]):
            model, preprocessor, names, recipe = (_transformers if "model_type" in config else _timm)(
                source, config
            )
    except InputError:
        raise
    except Exception as error:  # both libraries raise many kinds
        raise InputError(f"Cannot load fallback.name={name}: {one_line(error)}.") from error
    return Pretrained(model.eval(), preprocessor, _unique(names) if len(names) > 1 else ("0", "1"), recipe)


def untrained(recipe: dict[str, Any]) -> nn.Module:
    """The network, from its config alone. The run's folder has its weights."""
    with torch.random.fork_rng(devices=[]):
        if recipe["library"] == "transformers":
            auto = getattr(extra("transformers"), f"AutoModelFor{HEADS[recipe['reads']]}")
            config = _transformers_config(json.loads(recipe["config"]))
            return auto.from_config(config, trust_remote_code=False, dtype=torch.float32).eval()
        with tempfile.TemporaryDirectory() as folder:  # timm reads a config only from a file
            Path(folder, CONFIG).write_text(recipe["config"], encoding="utf-8")
            return extra("timm").create_model(f"local-dir:{folder}").eval()


def _config(source: str) -> dict[str, Any]:
    if not Path(source).is_dir():
        if Path(source).exists() or source.startswith((".", "/", "~")):
            raise InputError(f"fallback.name={source} is not a folder. Name the one with the {CONFIG}.")
        download = extra("huggingface_hub").hf_hub_download
        try:
            file = Path(download(source, CONFIG))
        except Exception as error:  # of the hub's client, or of the network
            raise InputError(
                f"fallback.name={source} is not a folder, and could not be fetched from the Hugging Face hub "
                f"({type(error).__name__}). Check the network, and the name, as in timm/resnet18.a1_in1k."
            ) from error
    elif not (file := Path(source, CONFIG)).is_file():
        raise InputError(
            f"{source} has no {CONFIG}. Name a folder from save_pretrained or timm's save_for_hf."
        )
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"The {CONFIG} of {source} is damaged: {one_line(error)}.") from None


def _no_head(source: str, cause: str) -> InputError:
    return InputError(
        f"{source} has no trained head that classifies a text or an image ({cause}). "
        "Name a model that was fine-tuned as a classifier."
    )


def _timm(source: str, config: dict[str, Any]) -> tuple[Any, ...]:
    timm, data = extra("timm"), extra("timm.data")
    model = timm.create_model(
        f"{'local-dir' if Path(source).is_dir() else 'hf-hub'}:{source}", pretrained=True
    )
    if not model.num_classes:
        raise _no_head(source, "it has no classes")
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(number), number) for number in range(model.num_classes)]
    if not names and (subset := data.infer_imagenet_subset(model)):
        names = data.ImageNetInfo(subset).label_descriptions()
        names = [name.partition(",")[0] for name in names]
    names = names if names and len(names) == model.num_classes else range(model.num_classes)
    transform = ImageTransform("timm", json.loads(json.dumps(data.resolve_model_data_config(model))))
    return model, transform, names, {"library": "timm", "config": json.dumps(config)}


def _transformers_config(config: dict[str, Any]) -> Any:
    transformers = extra("transformers")
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model of the type {config['model_type']!r}, and code that comes with a "
            "model is never run. Upgrade transformers, or build the model yourself, as fallback=custom."
        )

    def without_code(entries: Any) -> Any:
        if not isinstance(entries, dict):
            return entries
        return {key: without_code(one) for key, one in entries.items() if not key.endswith(CODE_KEYS)}

    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(without_code(config))


def _transformers(source: str, entries: dict[str, Any]) -> tuple[Any, ...]:
    transformers, config = extra("transformers"), _transformers_config(entries)
    architecture = " ".join(config.architectures or ["of no stated architecture"])
    if not (reads := next((kind for kind, head in HEADS.items() if head in architecture), None)):
        raise _no_head(source, f"it is a {architecture}")
    if config.problem_type in ("regression", "multi_label_classification"):
        raise InputError(f"{source} is for {config.problem_type}, and a cascade gives each input one class.")
    with _quiet(transformers.logging):
        model, loading = getattr(transformers, f"AutoModelFor{HEADS[reads]}").from_pretrained(
            source, config=config, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):
            raise _no_head(source, f"its weights lack {missing[0]}")
        preprocessor = (_tokenizer if reads == "text" else _image_processor)(source, model)
    names = [config.id2label[number] for number in range(config.num_labels)]
    saved = {key: one for key, one in json.loads(model.config.to_json_string(False)).items() if key[0] != "_"}
    return (
        model,
        preprocessor,
        names,
        {"library": "transformers", "reads": reads, "config": json.dumps(saved)},
    )


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """What transformers would warn of is refused here, in fewer words."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _tokenizer(source: str, model: Any) -> Tokenizer:
    own = extra("transformers").AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    advice = "Load the model yourself, and pass it to fit_cascade with a collate_fn."
    if len(own) <= len(own.all_special_ids) + 1:  # which is what transformers makes of missing files
        raise InputError(f"{source} has no tokenizer. Save it there too, with tokenizer.save_pretrained.")
    if not hasattr(own, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {source} is written in Python, and cannot be saved. {advice}")
    # A decoder may have been trained without padding. It finds a text's end by the token in its config.
    choices = (own.pad_token_id, model.config.pad_token_id, own.eos_token_id, 0)
    padding = next(token for token in choices if token is not None)
    if model.config.pad_token_id is None:
        model.config.pad_token_id = padding
    backend = extra("tokenizers").Tokenizer.from_str(own.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    if (limit := min(own.model_max_length, _positions(model))) < UNLIMITED:
        backend.enable_truncation(limit, direction=own.truncation_side)
    taken = inspect.signature(model.forward).parameters
    given = {*own.model_input_names, "input_ids", "attention_mask"}
    tokenizer = Tokenizer(
        backend.to_str(),
        [name for name in TOKEN_TENSORS if name in given and name in taken],
        [padding, own.pad_token_type_id],
        own.padding_side == "left",
        own.split_special_tokens,
    )
    for text in TRIED_TEXTS:
        if tokenizer.prepared(text)[0] != own(text, truncation=limit < UNLIMITED, max_length=limit).input_ids:
            raise InputError(f"The tokenizer of {source} does more than can be saved of it. {advice}")
    return tokenizer


def _positions(model: Any) -> int:
    """RoBERTa and its kin number their positions from past the padding token."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    skipped = -1 if (padding := getattr(table, "padding_idx", None)) is None else padding
    stated = getattr(model.config, "max_position_embeddings", None) or -1
    return stated - skipped - 1 if stated > 0 else UNLIMITED


def _image_processor(source: str, model: Any) -> ImageTransform:
    own = extra("transformers").AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    channels = getattr(model.config, "num_channels", 3)
    config = {"class": type(own).__name__, "settings": own.to_json_string(), "input_size": [channels]}
    return ImageTransform("transformers", config)


def _unique(names: Sequence[Any]) -> tuple[str, ...]:
    """ImageNet has a crane that flies and a crane that lifts."""
    counts = Counter(map(str, names))
    return tuple(
        f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(map(str, names))
    )
