"""Refusing the hub models that do not give a text or an image one class, with a message for each kind."""

from collections.abc import Callable, Mapping
from typing import Any

from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import extra

HEADS = {"text": "SequenceClassification", "images": "ImageClassification"}
MAIN_INPUTS = {"text": "input_ids", "images": "pixel_values"}
ONE_CLASS = "A cascade gives each text or image one class."
FINE_TUNED = "Name a model that was fine-tuned as a classifier."
OWN_MODULE = "Load it yourself, and pass the module to fit_cascade with its inputs as tensors."
# Each entry is a part of an architecture's name, what such a model is, and advice for the user.
OTHER_HEADS = (
    ("TokenClassification", "a tagger, which gives each token a class", ONE_CLASS),
    ("QuestionAnswering", "a question answering model", ONE_CLASS),
    ("MultipleChoice", "a multiple choice model, which ranks answers", ONE_CLASS),
    ("Detection", "an object detector", ONE_CLASS),
    ("Segmentation", "a segmentation model", ONE_CLASS),
    ("ForCTC", "a speech recogniser", ONE_CLASS),
    ("AudioClassification", "an audio classifier, and fallback=hub reads only text and images", OWN_MODULE),
    ("VideoClassification", "a video classifier, and fallback=hub reads only text and images", OWN_MODULE),
)

HasFile = Callable[[str], bool]  # says whether the model's folder or repository has a file of this name


def no_head(source: str, cause: str) -> InputError:
    """Return the error for a model whose weights hold no classifier."""
    return InputError(
        f"{source} has no trained head that classifies a text or an image ({cause}). {FINE_TUNED}"
    )


def check_not_adapter(source: str, has_file: HasFile) -> None:
    """Refuse a PEFT adapter, which transformers would apply or ignore, depending on what is installed."""
    if has_file("adapter_config.json"):
        raise InputError(
            f"{source} holds a PEFT adapter, such as LoRA, and not a whole model. Merge it with peft, as in "
            "model.merge_and_unload().save_pretrained(NEW_FOLDER), and save the tokenizer there too."
        )


def what_it_reads(source: str, config: Any, has_file: HasFile) -> str:
    """Return "text" or "images" for the transformers `config` of a classifier, and refuse any other."""
    architecture = " ".join(config.architectures or ["model of no stated architecture"])
    reads = next((kind for kind, head in HEADS.items() if head in architecture), None)
    if reads is None:
        raise _not_a_classifier(source, architecture, has_file)
    _check_main_input(source, architecture, reads)
    if config.num_labels > 1 and config.problem_type == "regression":
        raise InputError(f"{source} is a regressor (its problem_type is regression). {ONE_CLASS}")
    if config.num_labels > 1 and config.problem_type == "multi_label_classification":
        raise InputError(f"{source} is a multi-label model, which gives several labels at once. {ONE_CLASS}")
    return reads


def _not_a_classifier(source: str, architecture: str, has_file: HasFile) -> InputError:
    for part, noun, advice in OTHER_HEADS:
        if part in architecture:
            return InputError(f"{source} is {noun} ({architecture}). {advice}")
    if has_file("config_setfit.json") or has_file("model_head.pkl"):
        return InputError(
            f"{source} is a SetFit model, whose head is a pickle that is never run here. Wrap its body and "
            "head in one nn.Module, and pass that to fit_cascade with a collate_fn."
        )
    if has_file("modules.json"):
        return InputError(f"{source} is a sentence-transformers embedder, which gives vectors. {ONE_CLASS}")
    return no_head(source, f"it is a {architecture}, which gives embeddings or tokens")


def _check_main_input(source: str, architecture: str, reads: str) -> None:
    """Refuse a model that reads something else. Wav2Vec2's is called a sequence classifier too."""
    model_class = getattr(extra("transformers"), architecture, None)
    name = getattr(model_class, "main_input_name", MAIN_INPUTS[reads])
    if name != MAIN_INPUTS[reads]:
        found = "audio" if name in ("input_values", "input_features") else f"a tensor called {name!r}"
        raise InputError(
            f"{source} is a {architecture}, which classifies {found}, and fallback=hub reads only text and "
            f"images. {OWN_MODULE}"
        )


def single_output_kind(config: Mapping[str, Any]) -> str | None:
    """Return what kind of model with one output the `config` describes, or None if it does not say."""
    if any(key.startswith(("sbert_ce_", "sentence_transformers")) for key in config):
        return "a reranker (a cross-encoder with one score)"
    if config.get("problem_type") == "regression":
        return "a regressor (its problem_type is regression)"
    return None
