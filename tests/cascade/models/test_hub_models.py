"""Hub models of many kinds, tiny and random. The right answer is the transformers pipeline's on one input."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from neuroevo import InputError, Settings
from neuroevo.cascade.models import hub, hub_text
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.log import collated
from neuroevo.data.rows import stack
from neuroevo.pipeline.purpose import purpose_of

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")

TOKENS = ["<s>", "<pad>", "</s>", "<unk>", *(f"w{number}" for number in range(20))]
TEXTS = ["w1", "w2 w3 w4 w5 w6 w7", "w1 </s> w2", "w3 </s> w4 </s> w9", "w5 <pad>", "", "w8 w9 " * 7]
PAIRS = [("w1 w2", "w3 w4 w5"), ("w6", "")]
SIZES = {
    "vocab_size": len(TOKENS),
    "decoder_start_token_id": 1,
    "eos_token_id": 2,
    "bos_token_id": 0,
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "intermediate_size", "d_ff", "d_inner"), 8),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "head_dim", "d_head", "d_kv"), 8),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers"), 1),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_attention_heads", "n_head", "num_heads"), 1),
    **dict.fromkeys(("num_key_value_heads", "encoder_attention_heads", "decoder_attention_heads"), 1),
    **dict.fromkeys(("initializer_range", "init_std"), 0.5),
}


def saved(folder, kind, pad_token="<pad>", side="right", **config):
    """A classifier whose tokenizer appends EOS."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({t: n for n, t in enumerate(TOKENS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
    )
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (kind == "bert")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="</s>",
        pad_token=pad_token,
        padding_side=side,
        model_input_names=names,
    ).save_pretrained(folder)
    config_class = transformers.CONFIG_MAPPING[kind]
    sizes = {key: size for key, size in SIZES.items() if key in config_class().to_dict()}
    torch.manual_seed(0)
    config = config_class(**sizes | {"pad_token_id": 1, "num_labels": 3} | config)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return str(folder)


def by_pipeline(task, folder, inputs):
    pipeline = transformers.pipeline(task, folder, device="cpu")
    answers = (pipeline(item, top_k=3, function_to_apply="none") for item in inputs)
    return torch.tensor(
        [[one["score"] for one in sorted(row, key=lambda one: one["label"])] for row in answers]
    )


def read(folder, inputs, kind=None):
    settings = Settings(fallback=FallbackSettings(kind="hub", name=folder), max_disagreement=0.1)
    x = stack(task_from_datasets(inputs, purpose=purpose_of(settings, kind)).train)[0]
    return collated(x)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"pad_token": None, "pad_token_id": None}),
        ("llama", {"pad_token_id": 3, "max_position_embeddings": 8}),
        ("gpt2", {"side": "left", "pad_token_id": -1}),
        ("bert", {"side": "left"}),
        ("xlnet", {}),
        ("bart", {}),
        ("t5", {"decoder_start_token_id": 1}),
        ("fnet", {}),
    ],
)
def test_each_text_of_a_batch_gets_the_pipelines_logits(kind, changes, tmp_path):
    folder = saved(tmp_path, kind, **changes)
    inputs = [*TEXTS, *({"text": first, "text_pair": second} for first, second in PAIRS)]
    expected, found = by_pipeline("text-classification", folder, inputs), hub.pretrained(folder)
    batch = read(folder, [*TEXTS, *PAIRS])
    users_own = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    restored = hub.restored(found.recipe, found.model.state_dict())
    for model in (found.model, restored, hub.as_in_run(found.recipe, users_own)):
        torch.testing.assert_close(model(**batch)["logits"], expected, atol=1e-4, rtol=1e-4)
    assert found.recipe["batching"].get("one_by_one", False) == (kind == "fnet")  # which has no mask


def test_rows_stay_independent_in_an_exported_graph(tmp_path):
    folder = saved(tmp_path, "bart", use_cache=False)
    example, batch = read(folder, [TEXTS[-1]] * len(TEXTS)), read(folder, TEXTS)
    graph = torch.export.export(hub.pretrained(folder).model, (), example).module()
    expected = by_pipeline("text-classification", folder, TEXTS)
    torch.testing.assert_close(graph(**batch).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_difference_from_the_pipeline_is_refused_with_its_cause(tmp_path, monkeypatch):
    folder = saved(tmp_path, "gpt2", side="left")
    with monkeypatch.context() as patch:
        patch.setattr(hub_text, "_ignores_padding", lambda *arguments: True)
        with pytest.raises(InputError, match="depend on the other inputs of a batch"):
            read(folder, TEXTS)
    original = hub_text._saved_form

    def without_w7(*arguments):
        tokenizer = original(*arguments)
        return replace(tokenizer, definition=tokenizer.definition.replace('"w7"', '"other"'))

    monkeypatch.setattr(hub_text, "_saved_form", without_w7)
    with pytest.raises(InputError, match=r"would answer 'w2 w3 .* its tokenizer"):
        read(folder, TEXTS)


def test_a_missing_text_or_a_path_is_named(tmp_path):
    folder = saved(tmp_path, "bert")
    with pytest.raises(InputError, match=r"Row 1 .* A text is missing"):
        read(folder, ["w1", float("nan"), "w2"])
    with pytest.raises(InputError, match="not 3 texts at once"):
        read(folder, [("w1", "w2", TEXTS[1])])
    with pytest.raises(InputError, match="not the single value"):
        read(folder, tmp_path / "texts.csv")


def vit(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, initializer_range=0.5, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)


def timm_in_transformers(folder):
    timm = pytest.importorskip("timm")
    pretrained = timm.create_model("test_resnet").pretrained_cfg | {"input_size": (3, 32, 32)}
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet", num_labels=3, pretrained_cfg=pretrained
    )
    transformers.TimmWrapperForImageClassification(config).save_pretrained(folder)


@pytest.mark.parametrize("save", [vit, timm_in_transformers])
def test_odd_images_get_the_pipelines_logits(save, tmp_path):
    save(folder := str(tmp_path / "model"))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8))
    turned = Image.Exif()
    turned[0x0112] = 6
    image.convert("RGB").save(tmp_path / "turned.jpg", exif=turned)
    for mode in ("RGBA", "L", "LA"):
        image.convert(mode).save(tmp_path / f"{mode}.png")
    files = sorted(str(path) for path in tmp_path.glob("*.*"))
    found = hub.pretrained(folder)
    logits = hub.restored(found.recipe, found.model.state_dict())(read(folder, files)).logits
    torch.testing.assert_close(
        logits, by_pipeline("image-classification", folder, files), atol=1e-4, rtol=1e-4
    )


def test_weights_under_the_names_of_an_earlier_release_are_restored(tmp_path):
    from safetensors.torch import load_file

    vit(tmp_path)
    found, earlier = hub.pretrained(str(tmp_path)), load_file(tmp_path / "model.safetensors")
    assert "vit.encoder.layer.0.attention.attention.query.weight" in earlier  # as transformers 5.0 named it
    torch.testing.assert_close(hub.restored(found.recipe, earlier).state_dict(), found.model.state_dict())
    del earlier["classifier.bias"]
    with pytest.raises(InputError, match=r"lack classifier\.bias"):
        hub.restored(found.recipe, earlier)


@pytest.mark.parametrize(
    ("entries", "file", "message"),
    [
        ({"architectures": ["BertForQuestionAnswering"]}, None, "question answering"),
        ({"architectures": ["BertModel"]}, None, "no trained head"),
        ({"architectures": ["BertModel"]}, "model_head.pkl", "SetFit"),
        ({"architectures": ["Wav2Vec2ForSequenceClassification"]}, None, "classifies audio"),
        ({}, "adapter_config.json", "LoRA.*merge_and_unload"),
    ],
)
def test_another_kind_of_model_is_refused_by_name(entries, file, message, tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"], **entries}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if file:
        (tmp_path / file).touch()
    with pytest.raises(InputError, match=message):
        hub.pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("entries", "setting"),
    [
        ({"problem_type": "regression"}, "tolerance"),
        ({"sentence_transformers": {"version": "5"}}, "top_k"),
    ],
)
def test_the_config_shows_what_one_output_means_unless_a_kind_is_stated(entries, setting, tmp_path):
    folder = saved(tmp_path, "bert", num_labels=1, **entries)
    with pytest.raises(InputError, match=f"needs task.{setting}"):
        read(folder, TEXTS)
    assert len(read(folder, TEXTS, "binary")["input_ids"]) == len(TEXTS)
