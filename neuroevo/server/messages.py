"""The JSON of requests and of answers."""

import base64
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from neuroevo.bundle.predictor import Predictor
from neuroevo.bundle.routers import ArrayPrediction
from neuroevo.core.batches import Batch, first_of, n_rows
from neuroevo.core.errors import InputError
from neuroevo.data.texts.queries import query_in
from neuroevo.server.settings import ServerSettings

FORM = 'Send {"inputs": [...]}, with one item for each input'
INPUTS = {
    "text": "A text, or a list of two texts for a pair.",
    "queries": 'A query with its documents: {"query": "...", "documents": ["...", "..."]}.',
    "images": "The content of an image file, in base64.",
    "table": "A row: an object with a value, or null, for each column.",
    "arrays": "One row of numbers in nested lists, or an object of them if the model reads several arrays.",
}
ANSWERS = "One answer for each input, in order. A forecast has one for each time with enough history."
REFUSALS = {
    "400": "The body is not JSON.",
    "408": "The body came too slowly.",
    "413": "The body, or its rows, pixels or queries, are over the limit.",
    "422": "The model cannot read the inputs.",
    "503": "The queue is full.",
}
PIXELS_PER_BYTE = 20  # of `max_body_bytes`. A photo in JPEG has about 5
NAMED_KINDS = ("classification", "multilabel", "tagging")  # whose answers refer to the classes


class Refusal(Exception):
    """A request that gets no answer. The message goes to the caller, and is never logged."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def batch_in(body: bytes | bytearray, predictor: Predictor, limits: ServerSettings) -> Batch:
    """Return the batch that a request holds, or raise a `Refusal` or an InputError."""
    try:
        message = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"The body is not JSON in UTF-8 ({error}). {FORM}.") from None
    items = message.get("inputs") if isinstance(message, dict) else None
    if not isinstance(items, list) or not items:
        raise InputError(f"The body has no list of one or more inputs. {FORM}.")
    if others := message.keys() - {"inputs"}:
        raise InputError(f"There is no field {min(others)!r:.40}. {FORM}.")
    reads = predictor.reader.reads
    max_rows = limits.max_rows
    _check_rows(len(items), max_rows)
    if reads == "images":
        items = list(map(_image_file, items))
        _check_pixels(items, PIXELS_PER_BYTE * limits.max_body_bytes)
    elif reads == "queries":
        items = [query_in(item, getattr(predictor.reader.preprocessor, "columns", ())) for item in items]
        _check_rows(len(items) * max(len(documents) for _, documents in items), max_rows)
        _check_queries(items, limits.max_body_bytes)
    elif reads == "text":
        _check_texts(items)
    batch = predictor.encode(items)
    if predictor.kind == "ranking":
        _check_rows(n_rows(batch) * first_of(batch).shape[1], max_rows)
    return batch


def _check_rows(count: int, max_rows: int) -> None:
    if count > max_rows:
        raise Refusal(413, f"The request has {count:,} rows, and the limit is {max_rows:,} (max_rows).")


def _check_pixels(files: list[bytes], limit: int) -> None:
    """Refuse images that are small only while they are compressed. This reads only their headers."""
    from neuroevo.data.images import opened  # only images need Pillow

    pixels = 0
    for file in files:
        with opened(file) as image:
            pixels += image.width * image.height
    if pixels > limit:
        raise Refusal(
            413,
            f"The images have {pixels:,} pixels, and the limit is {limit:,} "
            f"({PIXELS_PER_BYTE} times max_body_bytes).",
        )


def _check_queries(items: list[Any], limit: int) -> None:
    """Refuse long queries with many documents, as the tokenizer reads a query again with each."""
    if (length := sum(len(query) * len(documents) for query, documents in items)) > limit:
        raise Refusal(
            413,
            f"Counted once for each document, the queries have {length:,} characters, and the limit is "
            f"{limit:,} (max_body_bytes).",
        )


def _check_texts(items: list[Any]) -> None:
    """Refuse the items from which `encode` would drop a label, as a request has none."""
    for item in items:
        is_pair = (
            isinstance(item, list) and len(item) in (1, 2) and all(isinstance(part, str) for part in item)
        )
        if not (is_pair or isinstance(item, str | dict)):
            raise InputError(f"Each input must be a text or a pair of texts, not {item!r:.40}.")


def _image_file(item: Any) -> bytes:
    """Decode an image. It is never left as a text, which `encode` would open as a path."""
    if isinstance(item, str):
        content = item.partition(";base64,")[2] if item.startswith("data:") else item
        with suppress(ValueError):
            return base64.b64decode("".join(content.split()), validate=True)
    raise InputError("Send each image as the content of its file in base64. The server opens no path or URL.")


def answers_of(found: ArrayPrediction, predictor: Predictor) -> bytes:
    """Return the JSON list of the answers. NaN and infinity become null."""
    field = predictor.field
    answers = getattr(found, field)
    answered = found.answered.tolist()
    if answers.dtype.kind == "i":
        answers = answers.astype(np.int64)  # onnxruntime gives `longlong`, which orjson does not know
    if predictor.kind in ("tagging", "ranking"):
        answers = [row[row >= 0] for row in answers]
    columns = {
        field: [answer if has_one else None for answer, has_one in zip(answers, answered, strict=True)]
    }
    if predictor.kind in NAMED_KINDS:
        columns["prediction"] = [_names(answer, predictor.classes) for answer in columns[field]]
    columns |= {"stage": found.stage.tolist(), "margin": list(found.margin), "answered": answered}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return orjson.dumps(rows, default=np.ndarray.tolist, option=orjson.OPT_SERIALIZE_NUMPY)


def _names(answer: Any, classes: tuple[str, ...]) -> str | list[str] | None:
    if answer is None or not answer.ndim:
        return answer if answer is None else classes[answer]
    return [classes[number] for number in (np.flatnonzero(answer) if answer.dtype == bool else answer)]


def description_of(predictor: Predictor) -> dict[str, Any]:
    """Return the OpenAPI description of `POST /predict` for this model."""
    reader = predictor.reader
    item: dict[str, Any] = {"description": INPUTS[reader.reads]}
    if reader.reads == "arrays":
        item["description"] += f" A batch is {reader.layout}."
    elif reader.encoding:
        item |= {"type": "object", "properties": {name: {} for name in reader.encoding.raw_types()}}
    item |= {"examples": ["a text"]} if reader.reads == "text" else {}
    inputs = {"type": "array", "minItems": 1, "items": item}
    fields = {
        predictor.field: {
            "description": "The answer, as in a prediction in Python, or null if there is none."
        },
        "stage": {"type": "integer", "description": f"From 0. The fallback is {len(predictor.stages)}."},
        "margin": {"type": ["number", "null"], "description": "In the last model that saw the input."},
        "answered": {"type": "boolean"},
    }
    if predictor.kind in NAMED_KINDS:
        fields["prediction"] = {"description": "The name of the class, or those of the labels or tags."}
    refusal = _json({"type": "object", "properties": {"detail": {"type": "string"}}})
    answers = _json({"type": "array", "items": {"type": "object", "properties": fields}})
    return {
        "requestBody": {
            "required": True,
            **_json({"type": "object", "required": ["inputs"], "properties": {"inputs": inputs}}),
        },
        "responses": {
            "200": {"description": ANSWERS, **answers},
            **{status: {"description": cause, **refusal} for status, cause in REFUSALS.items()},
        },
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
