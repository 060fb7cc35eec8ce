"""Checkpoints and tokenizers as other libraries save them, compared with Transformers itself."""

import json
import pathlib
import sys

import numpy as np
import pytest
import torch
import transformers
from language_models import create_byte_tokenizer, create_tiny_model
from PIL import Image
from safetensors.torch import load_file, save_file
from support import compute_relative_error, create_seeded

import actforge
from actforge.exporters.sources.hf.loader import open_hf

TEXTS = ["a", "the sky", "snow is white", "no", "a much longer line than that"]


def save_classifier(family, pad_id, labels=3, **tokenizer_settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 48}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=259, num_labels=labels, pad_token_id=pad_id, initializer_range=0.3, **sizes
    )
    model = create_seeded(lambda: transformers.AutoModelForSequenceClassification.from_config(config))
    tokenizer = create_byte_tokenizer()
    for name, value in tokenizer_settings.items():
        setattr(tokenizer, name, value)
    for component in (model, tokenizer):
        component.save_pretrained("model")
    return model.requires_grad_(False), tokenizer


@pytest.mark.parametrize(
    ("family", "pad_id", "settings"),
    [
        pytest.param("gpt2", 2, {"pad_token": None, "padding_side": "right"}, marks=pytest.mark.slow),
        ("gpt2", 0, {}),
        pytest.param("mobilebert", 0, {}, marks=pytest.mark.slow),
    ],
    ids=["pad id from the model config", "left padding shifts positions", "embeddings mix neighbors before the mask"],
)
def test_batched_text_scores_match_unbatched_scores(family, pad_id, settings):
    model, tokenizer = save_classifier(family, pad_id, **settings)
    expected = np.concatenate([model(torch.tensor([tokenizer(text).input_ids])).logits for text in TEXTS])
    with actforge.load(actforge.deploy("hf:model", backend="onnxruntime-cpu")) as loaded:
        np.testing.assert_allclose(loaded(TEXTS), expected, atol=1e-3 * np.abs(expected).max())
        with pytest.raises(actforge.InputError, match=r"at least \d+ tokens"):
            loaded(["ab " * 1_000_000])
        np.testing.assert_array_equal(loaded(["ab " * 1_000_000], truncate=True), loaded(["ab " * 16]))


def test_reranker_treats_a_tuple_as_one_pair():
    model, tokenizer = save_classifier("bert", 0, labels=1)
    expected = model(**tokenizer("the sky", "is blue", return_tensors="pt")).logits
    with actforge.load(actforge.deploy("hf:model", backend="onnxruntime-cpu")) as loaded:
        np.testing.assert_allclose(loaded(("the sky", "is blue")), expected, atol=1e-4)


@pytest.mark.parametrize("suffix", ["weight_scale", "lora_A.weight", "bias"])
def test_unused_layer_tensor_is_rejected(suffix):
    create_tiny_model("llama").save_pretrained("model")
    name = f"model.layers.0.self_attn.v_proj.{suffix}"
    save_file(load_file("model/model.safetensors") | {name: torch.ones(1)}, "model/model.safetensors", {"format": "pt"})
    with pytest.raises(actforge.InputError, match=name):
        actforge.export("hf:model")


BERT_SIZES = {"vocab_size": 259, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
BERT_SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 32}
FP32 = {"backend": "onnxruntime-cpu", "precision": "fp32"}


def update_json(path, **values):
    pathlib.Path(path).write_text(json.dumps(json.loads(pathlib.Path(path).read_text()) | values))


def add_weight(name, path="model/model.safetensors"):
    save_file(load_file(path) | {name: torch.ones(1)}, path, {"format": "pt"})


def save_bert(class_name, saved_architecture):
    getattr(transformers, class_name)(transformers.BertConfig(**BERT_SIZES)).save_pretrained("model")
    update_json("model/config.json", architectures=[saved_architecture])


def test_unused_head_requires_an_explicit_task():
    save_bert("BertForSequenceClassification", "BertModel")
    with pytest.raises(actforge.InputError, match=r"classifier\.bias.*`task=`"):
        open_hf("model", None, False)
    assert open_hf("model", "feature-extraction", False).params == {"task": "feature-extraction"}


@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "BertModel"])
def test_pretraining_heads_and_stale_buffers_are_ignored(architecture):
    save_bert("BertForPreTraining", architecture)
    add_weight("bert.embeddings.position_ids")
    assert type(open_hf("model", None, False).adapter.wrapped).__name__ == architecture


@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.extra_norm.weight", "lm_head.bias"])
def test_unused_backbone_weight_is_rejected_despite_explicit_task(name):
    create_tiny_model("llama").save_pretrained("model")
    add_weight(name)
    with pytest.raises(actforge.InputError, match=name):
        open_hf("model", "text-generation", False)


def test_inferred_task_does_not_drop_a_decoder():
    create_tiny_model("t5").save_pretrained("model")
    update_json("model/config.json", architectures=["T5Model"])
    with pytest.raises(actforge.InputError, match="decoder weights"):
        open_hf("model", None, False)


def test_quantization_config_is_rejected():
    create_tiny_model("llama").save_pretrained("model")
    update_json("model/config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(actforge.InputError, match="quantization_config"):
        open_hf("model", None, False)


@pytest.mark.slow
@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_fixed_length_bundle_returns_no_padded_positions(padding_side):
    model, tokenizer = create_tiny_model("llama", vocab_size=259).model.requires_grad_(False), create_byte_tokenizer()
    tokenizer.padding_side = padding_side
    for component in (model, tokenizer):
        component.save_pretrained("model")
    shapes = {"min_shapes": "input_ids:1x32", "max_shapes": "input_ids:4x32"}
    with actforge.load(actforge.deploy("hf:model", data=TEXTS, **shapes, **FP32)) as loaded:
        for text, actual in zip(TEXTS, loaded(TEXTS), strict=True):
            np.testing.assert_allclose(actual, model(**tokenizer(text, return_tensors="pt"))[0][0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", [None, "feature-extraction"])
def test_clip_keeps_its_projections(task):
    config = transformers.CLIPTextConfig(**BERT_SIZES, projection_dim=8, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    text_model, tokenizer = (
        create_seeded(lambda: transformers.CLIPTextModelWithProjection(config)),
        create_byte_tokenizer(),
    )
    config = transformers.CLIPVisionConfig(**BERT_SIZES, projection_dim=8, image_size=16, patch_size=8)
    image_model = create_seeded(lambda: transformers.CLIPVisionModelWithProjection(config))
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    for component, directory in (
        (text_model, "text"),
        (tokenizer, "text"),
        (image_model, "image"),
        (processor, "image"),
    ):
        component.save_pretrained(directory)
    image = Image.radial_gradient("L").convert("RGB")
    with torch.no_grad(), actforge.load(actforge.deploy("hf:text", task=task, **FP32)) as loaded:
        expected = torch.cat([text_model(**tokenizer(text, return_tensors="pt")).text_embeds for text in TEXTS])
        np.testing.assert_allclose(loaded(TEXTS)["text_embeds"], expected, atol=1e-4)
    with torch.no_grad(), actforge.load(actforge.deploy("hf:image", task=task, **FP32)) as loaded:
        expected = image_model(**processor(image, return_tensors="pt")).image_embeds
        assert compute_relative_error(loaded([image])["image_embeds"], expected) < 0.01


def save_adapter(base_directory, config=None, auto_class=transformers.AutoModelForCausalLM, **model_options):
    """Write a base model to `base_directory` and a trained adapter to `model`. Return the PEFT model."""
    import peft

    create_tiny_model("llama", tie_word_embeddings=True).save_pretrained(base_directory)
    base_model = auto_class.from_pretrained(pathlib.Path(base_directory).resolve(), **model_options)
    config = {"task_type": "CAUSAL_LM", "target_modules": ["v_proj"]} | (config or {})
    model = peft.get_peft_model(base_model, peft.get_peft_config({"peft_type": "LORA"} | config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained("model", save_embedding_layers=False)
    return model.eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("base_directory", ["model", "base"])
@pytest.mark.parametrize(
    "config",
    [{}, {"use_rslora": True}, {"target_modules": ["lm_head"]}, {"peft_type": "IA3", "feedforward_modules": []}],
    ids=["LoRA", "rsLoRA", "tied weight", "IA3"],
)
def test_adapter_is_applied(base_directory, config):
    model, source = save_adapter(base_directory, config), open_hf("model", None, False)
    expected = model(**{name: torch.from_numpy(x) for name, x in source.example.items()}).logits
    assert compute_relative_error(source.run_reference(source.example)[0], expected) < 1e-5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_adapter_with_a_new_head_deploys():
    auto_class = transformers.AutoModelForSequenceClassification
    model, ids = save_adapter("base", {"task_type": "SEQ_CLS"}, auto_class, num_labels=3), torch.randint(3, 90, (2, 9))
    with actforge.load(actforge.deploy("hf:model", **FP32)) as loaded:
        assert compute_relative_error(loaded(ids, torch.ones_like(ids)), model(ids).logits) < 1e-4


@pytest.mark.filterwarnings("ignore")
def test_partially_applicable_adapter_is_rejected(monkeypatch):
    save_adapter("model")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        with pytest.raises(actforge.InputError, match="only if the peft package is installed"):
            open_hf("model", None, False)
    update_json("model/adapter_config.json", target_modules=["v_proj", "q_proj"])
    with pytest.raises(actforge.InputError, match=r"adapter .* lacks .*q_proj"):
        open_hf("model", None, False)
    update_json("model/adapter_config.json", target_modules=["v_proj"], layers_to_transform=[0])
    with pytest.raises(actforge.InputError, match=r"adapter .* unused weight .*layers\.1"):
        open_hf("model", None, False)
    add_weight("model.layers.0.mlp.up_proj.weight_scale")
    with pytest.raises(actforge.InputError, match="weight_scale"):
        open_hf("model", None, False)
    pathlib.Path("model/adapter_config.json").unlink()
    with pytest.raises(actforge.InputError, match=r"has no adapter_config\.json"):
        open_hf("model", None, False)
