"""Rewriting the image transform of a hub model as an `ImageRecipe`, which needs neither timm nor PyTorch."""

import json
import math
from typing import Any

import numpy as np
from PIL import Image

from neuroevo.core.batches import as_array
from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.image_recipe import ImageRecipe
from neuroevo.data.preprocessors import ImageTransform

TRIED_SIZES = ((333, 500), (640, 427), (97, 131), (401, 400))  # of the noise on which both must agree
TRIED_LEVELS = (64, 192)  # near black and white, the libraries clip a bicubic filter's overshoot differently
MAX_LEVELS = 3  # of 255. transformers resizes with PyTorch, which rounds a few pixels otherwise than Pillow
CONVNEXT_WARPS_FROM = 384  # from this size on, its processor stretches the image and cuts nothing off


def in_pillow(transform: ImageTransform) -> ImageTransform:
    """Return a transform with the same results that needs only Pillow, or raise an InputError."""
    with tolerating_errors():  # an unusual transform may lack any setting
        recipe = (_of_timm if transform.library == "timm" else _of_transformers)(transform.config)
        rewritten = ImageTransform("pillow", recipe._asdict())
        level = 1 / recipe.white / min(recipe.std)
        rng = np.random.default_rng(0)
        images = (Image.fromarray(rng.integers(*TRIED_LEVELS, (*size, 3), np.uint8)) for size in TRIED_SIZES)
        gaps = (rewritten.prepared(image) - as_array(transform.prepared(image)) for image in images)
        if all(np.abs(gap).max() <= MAX_LEVELS * level for gap in gaps):
            return rewritten
    name = transform.config.get("class") or f"timm's transform with crop_mode={transform.config['crop_mode']}"
    raise InputError(
        f"A bundle cannot hold {name}, which does more than resize, crop and normalise in the usual way. "
        "Export the run to .onnx, and prepare the images yourself."
    )


def _of_timm(config: dict[str, Any]) -> ImageRecipe:
    resized = [math.floor(side / config["crop_pct"]) for side in config["input_size"][1:]]
    return ImageRecipe(
        config["input_size"],
        resized if config["crop_mode"] == "squash" else resized[:1],
        int(Image.Resampling[config["interpolation"].upper()]),
        rounds_down=False,
        white=255.0,
        mean=config["mean"],
        std=config["std"],
    )


def _of_transformers(config: dict[str, Any]) -> ImageRecipe:
    settings = json.loads(config["settings"])
    resized = kept = _sides(settings["size"])
    if settings.get("crop_pct"):
        kept = resized * 2
        resized = [int(kept[0] / settings["crop_pct"])] if kept[0] < CONVNEXT_WARPS_FROM else kept
    elif settings.get("do_center_crop"):
        kept = _sides(settings["crop_size"])
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    return ImageRecipe(
        [config["input_size"][0], *kept],
        resized,
        int(settings["resample"]),
        rounds_down=True,
        white=1 / settings["rescale_factor"] if settings.get("do_rescale") else 1.0,
        mean=np.ravel(mean).tolist(),
        std=np.ravel(std).tolist(),
    )


def _sides(size: dict[str, int]) -> list[int]:
    return [size["shortest_edge"]] if size.get("shortest_edge") else [size["height"], size["width"]]
