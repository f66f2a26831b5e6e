"""Loading models of transformers and timm, from the Hugging Face hub or from a folder.

Code that comes with a model is never run.
"""

import copy
import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.models import hub_kinds
from neuroevo.cascade.models.hub_batching import for_batches
from neuroevo.cascade.models.hub_embedder import Embedder, embedder_settings
from neuroevo.cascade.models.hub_kinds import EMBEDDER, HEADS, no_head
from neuroevo.cascade.models.hub_text import library_tokenizer, padding_right, tokenizer_for
from neuroevo.cascade.models.weights import fit_weights
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.preprocessors import ImageTransform, Preprocessor, extra
from neuroevo.runtimes.model import under

CONFIG = "config.json"
# Entries of a transformers config that could name code to fetch and run.
CODE_KEYS = ("auto_map", "custom_pipelines", "_implementation", "_implementation_internal")


class Pretrained(NamedTuple):
    """A hub model, with all that is needed to run it."""

    model: nn.Module
    preprocessor: Preprocessor
    classes: tuple[str, ...]
    recipe: dict[str, Any]  # JSON from which `restored` builds the model again
    kind: str | None  # that of its outputs, if its config shows it


def source_of(name: str) -> str:
    """Return `fallback.name` as the libraries take it: a folder with `~` expanded, or a name on the hub."""
    folder = Path(name).expanduser()
    return str(folder) if folder.is_dir() else name


def pretrained(name: str) -> Pretrained:
    """Load the classifier `name` so that it takes padded batches, with its tokenizer or image transform."""
    source = source_of(name)
    config = _config(source)
    if "model_type" not in config and "architecture" not in config:
        raise InputError(f"The {CONFIG} of {name} is not that of a transformers or timm model.")
    load = _transformers if "model_type" in config else _timm
    try:
        with torch.random.fork_rng(devices=[]):
            model, preprocessor, names, recipe, kind = load(source, config)
    except InputError:
        raise
    except Exception as error:  # both libraries raise many kinds
        raise_if_transient(error)
        raise InputError(f"Cannot load fallback.name={name}: {one_line(error)}.") from error
    return Pretrained(model.eval(), preprocessor, _unique(names), recipe, kind)


def unmodified(source: str) -> Any:
    """Load a transformers model exactly as its library runs it, without `for_batches` or any pooling."""
    return _loaded(source, _config(source))[0]


def restored(recipe: dict[str, Any], weights: Mapping[str, Tensor]) -> nn.Module:
    """Build the model of a stored run from its `Pretrained.recipe` and its state dict, with no network."""
    with torch.random.fork_rng(devices=[]):
        if recipe["library"] == "transformers":
            return _restored_transformers(recipe, weights)
        with tempfile.TemporaryDirectory() as folder:  # timm reads a config only from a file
            Path(folder, CONFIG).write_text(recipe["config"], encoding="utf-8")
            model = extra("timm").create_model(f"local-dir:{folder}").eval()
        fit_weights(model, weights, "the run")
        return model


def _restored_transformers(recipe: dict[str, Any], weights: Mapping[str, Tensor]) -> nn.Module:
    """Build the model through `from_pretrained`, which translates the weight names of earlier releases."""
    config = _transformers_config(json.loads(recipe["config"]))
    usual = next(head for head, reads in HEADS.items() if reads == recipe["reads"])
    auto_class = _auto_class(recipe.get("head", usual))
    weights = under("body", dict(weights)) if "embedder" in recipe else weights
    try:
        with quiet("transformers"):
            with torch.device("meta"):  # only to learn its class
                model_class = type(auto_class.from_config(copy.deepcopy(config), trust_remote_code=False))
            model, loading = model_class.from_pretrained(
                None, config=config, state_dict=dict(weights), dtype=torch.float32, output_loading_info=True
            )
    except RuntimeError as error:
        raise_if_transient(error)
        raise InputError(f"The weights in the run do not fit the model: {one_line(error)}.") from None
    if missing := _missing(loading, recipe.get("head", usual)):
        raise InputError(
            f"The weights in the run lack {missing[0]}. Install the release of transformers that wrote it: "
            f"{config.transformers_version}."
        )
    return as_in_run(recipe, model.eval())


def _auto_class(head: str) -> Any:
    return getattr(extra("transformers"), "AutoModel" if head == EMBEDDER else f"AutoModelFor{head}")


def _missing(loading: dict[str, Any], head: str) -> list[str]:
    """Return the weights that a checkpoint lacks. An embedder does not use its model's pooler."""
    return sorted(key for key in loading["missing_keys"] if head != EMBEDDER or not key.startswith("pooler."))


def as_in_run(recipe: dict[str, Any], model: nn.Module) -> nn.Module:
    """Adapt a transformers model to the padded batches of the run with this `recipe`.

    Any other model is returned as it is.
    """
    if recipe.get("reads") != "text" or not isinstance(model, extra("transformers").PreTrainedModel):
        return model
    if "embedder" in recipe:
        return Embedder(model, **recipe["embedder"])
    return (
        model
        if recipe.get("head") == "TokenClassification"
        else for_batches(model, **recipe.get("batching", {}))
    )


def _has_file(source: str, name: str) -> bool:
    if Path(source).is_dir():
        return Path(source, name).is_file()
    try:
        return bool(extra("huggingface_hub").file_exists(source, name))
    except Exception:  # without the network, the refusal is only less specific
        return False


def _read_json(source: str, name: str) -> Any:
    """Return the contents of one of the model's files, or None if it has no such file."""
    if not _has_file(source, name):
        return None
    is_local = Path(source).is_dir()
    return json.loads(
        Path(
            Path(source, name) if is_local else extra("huggingface_hub").hf_hub_download(source, name)
        ).read_bytes()
    )


def _config(source: str) -> dict[str, Any]:
    """Return the entries of the model's config.json, from its folder or from the hub."""
    if Path(source).is_dir():
        hub_kinds.check_not_adapter(source, partial(_has_file, source))
        file = Path(source, CONFIG)
        if not file.is_file():
            raise InputError(
                f"{source} has no {CONFIG}. Name a folder from save_pretrained or timm's save_for_hf."
            )
    elif Path(source).exists() or source.startswith((".", "/", "~")):
        raise InputError(f"fallback.name={source} is not a folder. Name the one with the {CONFIG}.")
    else:
        download = extra("huggingface_hub").hf_hub_download
        try:
            file = Path(download(source, CONFIG))
        except Exception as error:  # the hub's client and the network raise many kinds
            if isinstance(error, extra("huggingface_hub.errors").RemoteEntryNotFoundError):
                hub_kinds.check_not_adapter(source, partial(_has_file, source))
            raise InputError(
                f"fallback.name={source} is not a folder, and could not be fetched from the Hugging Face hub "
                f"({type(error).__name__}). Check the network, and the name, as in timm/resnet18.a1_in1k."
            ) from error
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"The {CONFIG} of {source} is damaged: {one_line(error)}.") from None


def _timm(source: str, config: dict[str, Any]) -> tuple[Any, ...]:
    """Load a timm model. Return the fields of `Pretrained`."""
    data = extra("timm.data")
    scheme = "local-dir" if Path(source).is_dir() else "hf-hub"
    model = extra("timm").create_model(f"{scheme}:{source}", pretrained=True)
    transform = _timm_transform(data.resolve_model_data_config(model))
    recipe = {"library": "timm", "config": json.dumps(config)}
    if not model.num_classes:
        return model, transform, (), recipe, "embedding"
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(number), number) for number in range(model.num_classes)]
    if not names and (subset := data.infer_imagenet_subset(model)):
        names = data.ImageNetInfo(subset).label_descriptions()
        names = [name.partition(",")[0] for name in names]
    names = names if names and len(names) == model.num_classes else range(model.num_classes)
    return model, transform, names, recipe, "classification" if len(names) > 1 else None


def _timm_transform(data_config: dict[str, Any]) -> ImageTransform:
    return ImageTransform("timm", json.loads(json.dumps(data_config)))  # as it will be after saving


def _transformers_config(config: dict[str, Any]) -> Any:
    """Build a transformers config from the entries of config.json, without any that could name code."""
    transformers = extra("transformers")
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model of the type {config['model_type']!r}, and code that comes with a "
            "model is never run. Upgrade transformers, or build the model yourself, as fallback=custom."
        )

    def without_code(entries: Any) -> Any:
        if not isinstance(entries, dict):
            return entries
        return {key: without_code(value) for key, value in entries.items() if not key.endswith(CODE_KEYS)}

    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(without_code(config))


def _loaded(source: str, entries: dict[str, Any]) -> tuple[Any, str]:
    """Load a transformers model. Return it, and its `hub_kinds.head_of`."""
    config = _transformers_config(entries)
    head = hub_kinds.head_of(source, config, partial(_has_file, source))
    model, loading = _auto_class(head).from_pretrained(
        source, config=config, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    if missing := _missing(loading, head):
        raise no_head(source, f"its weights lack {missing[0]}")
    return model.eval(), head


def _transformers(source: str, entries: dict[str, Any]) -> tuple[Any, ...]:
    """Load a transformers model. Return the fields of `Pretrained`."""
    preprocessor: Preprocessor
    with quiet("transformers"):
        model, head = _loaded(source, entries)
        config = json.loads(model.config.to_json_string(use_diff=False))
        saved = {key: value for key, value in config.items() if not key.startswith("_")}
        reads = HEADS.get(head, "text")
        recipe: dict[str, Any] = {
            "library": "transformers",
            "reads": reads,
            "head": head,
            "config": json.dumps(saved),
        }
        names = [
            model.config.id2label[number] for number in range(model.config.num_labels * (head != EMBEDDER))
        ]
        if reads == "images":
            preprocessor = _image_processor(source, model)
        elif head == "SequenceClassification":
            preprocessor, recipe["batching"] = tokenizer_for(library_tokenizer(source), model)
        else:
            tokenizer = library_tokenizer(source)
            if head == EMBEDDER:
                recipe["embedder"], recipe["max_tokens"] = embedder_settings(
                    source, partial(_read_json, source)
                )
                tokenizer.model_max_length = recipe["max_tokens"] or tokenizer.model_max_length
            preprocessor = padding_right(tokenizer, model)
    return as_in_run(recipe, model), preprocessor, names, recipe, hub_kinds.kind_of(head, entries, len(names))


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """Silence transformers inside the block, if that is the `library`.

    The problems that it would warn about are refused here with clearer messages.
    """
    if library != "transformers":
        yield
        return
    logging = extra("transformers").logging
    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _image_processor(source: str, model: Any) -> ImageTransform:
    processor = extra("transformers").AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    if model.config.model_type == "timm_wrapper":
        return _timm_transform(processor.data_config)
    channels = getattr(model.config, "num_channels", 3)
    config = {
        "class": type(processor).__name__,
        "settings": processor.to_json_string(),
        "input_size": [channels],
    }
    return ImageTransform("transformers", config)


def _unique(names: Sequence[Any]) -> tuple[str, ...]:
    """Add its number to each class name that occurs twice, such as ImageNet's "crane"."""
    counts = Counter(map(str, names))
    return tuple(
        f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(map(str, names))
    )
