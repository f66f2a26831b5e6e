"""Finding the kind of a hub model from its config, and refusing the others with a message for each."""

from collections.abc import Callable, Mapping
from typing import Any

from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import extra

# For each head, the end of the name of its architectures, and what it reads. An embedder has no head.
HEADS = {"SequenceClassification": "text", "ImageClassification": "images", "TokenClassification": "text"}
EMBEDDER = ""
PROBLEM_KINDS = {"regression": "regression", "multi_label_classification": "multilabel"}
MAIN_INPUTS = {"text": "input_ids", "images": "pixel_values"}
KINDS = "A cascade keeps classes, labels, tags, values, embeddings or a ranking of documents."
FINE_TUNED = "Name a fine-tuned model, or a sentence-transformers one, which says how its vectors are pooled."
ASK_ONE_OUTPUT = (
    "What does it mean? Set task.kind (kind= in Python) to binary for the logit or probability of a yes or "
    "no, to regression for a value, or to ranking for a reranker's score."
)
OWN_MODULE = "Load it yourself, and pass the module to fit_cascade with its inputs as tensors."
# Each entry is a part of an architecture's name, what such a model is, and advice for the user.
OTHER_HEADS = (
    ("QuestionAnswering", "a question answering model", KINDS),
    ("MultipleChoice", "a multiple choice model, which ranks answers", KINDS),
    ("Detection", "an object detector", KINDS),
    ("Segmentation", "a segmentation model", KINDS),
    ("ForCTC", "a speech recogniser", KINDS),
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


def head_of(source: str, config: Any, has_file: HasFile) -> str:
    """Return the key in `HEADS`, or `EMBEDDER`, for a transformers `config`. Refuse any other model."""
    architecture = " ".join(config.architectures or ["model of no stated architecture"])
    if head := next((head for head in HEADS if head in architecture), None):
        _check_main_input(source, architecture, HEADS[head])
        return head
    for part, noun, advice in OTHER_HEADS:
        if part in architecture:
            raise InputError(f"{source} is {noun} ({architecture}). {advice}")
    if has_file("config_setfit.json") or has_file("model_head.pkl"):
        raise InputError(
            f"{source} is a SetFit model, whose head is a pickle that is never run here. Wrap its body and "
            "head in one nn.Module, and pass that to fit_cascade with a collate_fn."
        )
    if not has_file("modules.json"):
        raise no_head(source, f"it is a {architecture}, which gives a vector for each token")
    return EMBEDDER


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


def kind_of(head: str, config: Mapping[str, Any], n_outputs: int) -> str | None:
    """Return the kind of output that the entries of a model's config.json show, or None if they do not."""
    if head in (EMBEDDER, "TokenClassification"):
        return "embedding" if head == EMBEDDER else "tagging"
    if n_outputs == 1 and any(key.startswith(("sbert_ce_", "sentence_transformers")) for key in config):
        return "ranking"  # it is a cross-encoder
    return PROBLEM_KINDS.get(config.get("problem_type") or "", "classification" if n_outputs > 1 else None)
