"""Vision-language classes, length-dependent rotary embeddings, and layers that a key-value cache cannot hold."""

import copy

import pytest
import torch
from language_models import (
    SWITCH_LENGTH,
    VOCABULARY_SIZE,
    create_byte_tokenizer,
    create_prompts,
    create_rotary_model,
    create_tiny_model,
    create_token_data,
    deploy_language_model,
    generate_greedy,
)
from torch import nn

import actforge
from actforge.exporters.sources.base import ModuleSource


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def measure_error(loaded, model, length):
    """The reference is a copy, since dynamic NTK keeps the frequencies of an earlier call."""
    ids = torch.randint(3, VOCABULARY_SIZE, (2, length))
    expected = copy.deepcopy(model)(ids).logits.detach()
    return float((loaded(ids, torch.ones_like(ids)) - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("family", "precision", "max_error"),
    [
        ("llama", "fp32", 1e-4),
        mark_slow("llama", "fp16", 0.02),
        mark_slow("phi3", "fp32", 1e-4),
        mark_slow("phi3", "fp16", 0.02),
        mark_slow("phimoe", "fp32", 1e-4),
        mark_slow("gemma3_text", "fp32", 1e-4),
    ],
)
def test_rotary_frequencies_switch_with_the_length(family, precision, max_error):
    model = create_rotary_model(family)
    data = create_token_data(model, 8)
    example = {name: torch.from_numpy(x[:2]) for name, x in data.items()}
    result = actforge.deploy(model, example, data=data, precision=precision, max_shapes="input_ids:4x48")
    with actforge.load(result) as loaded:
        for length in (48, SWITCH_LENGTH + 1, SWITCH_LENGTH, 30, 1, SWITCH_LENGTH - 1):
            assert measure_error(loaded, model, length) < max_error


@pytest.mark.slow
def test_short_text_keeps_its_frequencies_beside_a_long_one():
    """The switch lies past the lengths at which padding is probed."""
    model, tokenizer = create_rotary_model("llama", vocab_size=259, max_position_embeddings=64), create_byte_tokenizer()
    tokenizer.padding_side = "right"
    for part in (model, tokenizer):
        part.save_pretrained("model")
    options = {"precision": "fp32", "backend": "onnxruntime-cpu", "max_shapes": "input_ids:2x100"}
    with actforge.load(actforge.deploy("hf:model", **options)) as loaded:
        actual = torch.as_tensor(loaded(["a red boat" * 6, "b" * 100])[0])
    expected = model(**tokenizer("a red boat" * 6, return_tensors="pt")).logits[0].detach()
    torch.testing.assert_close(actual[: len(expected)], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_generation_context_ends_before_the_frequencies_switch(family):
    model, (prompt,) = create_rotary_model(family), create_prompts(5)
    with pytest.raises(actforge.InputError, match=f"from 8 to {SWITCH_LENGTH} tokens"):
        deploy_language_model(model, context=SWITCH_LENGTH + 1)
    with actforge.load(deploy_language_model(model, data=create_token_data(model, 8, 12))) as loaded:
        assert loaded.generate(prompt, 11) == generate_greedy(model, prompt, 11)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_vision_language_checkpoint_deploys_its_text_side(family):
    model, tokenizer = create_tiny_model(family, vocab_size=259), create_byte_tokenizer()
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    result = actforge.deploy("hf:model", generate=True, precision="fp32", out="cached")
    assert result.bundle.manifest.generation.context == 64
    assert not any("vision" in name for name in result.bundle.load_model().graph.initializers)
    with actforge.load(result) as loaded:
        expected = generate_greedy(model, tokenizer.encode("a red boat"), 20)
        assert loaded.generate("a red boat", 20) == tokenizer.decode(expected, skip_special_tokens=True)
    with actforge.load(actforge.deploy("hf:model", precision="fp32", out="plain")) as loaded:
        assert measure_error(loaded, model, 20) < 1e-4


class RunningMean(nn.Module):
    def forward(self, x):
        return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


def create_model_with_running_mean():
    model = create_tiny_model("llama")
    model.model.layers[1].mlp = nn.Sequential(model.model.layers[1].mlp, RunningMean())
    return model


LINEAR_ATTENTION_CONFIG = {"layer_types": ["full_attention", "linear_attention"], "head_dim": 16}
LINEAR_ATTENTION_CONFIG |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}


@pytest.mark.parametrize(
    ("create_model", "layer"),
    [
        (lambda: create_tiny_model("lfm2", layer_types=["full_attention", "conv"]), r"layers.1.conv \(Lfm2ShortConv"),
        (lambda: create_tiny_model("qwen3_5_text", **LINEAR_ATTENTION_CONFIG), r"layers.1.linear_attn \(Qwen3_5Gated"),
        (lambda: create_tiny_model("mamba"), r"layers.0.mixer \(MambaMixer"),
        (create_model_with_running_mean, r"layers.1.mlp.1 \(RunningMean"),
    ],
    ids=["lfm2", "qwen3_5", "mamba", "custom"],
)
def test_stateful_layer_is_rejected_by_name_before_capture(monkeypatch, create_model, layer):
    monkeypatch.delattr(ModuleSource, "capture_graph")
    with pytest.raises(actforge.InputError, match=rf"`actforge deploy --generate` cannot cache the layer \w+.{layer}"):
        deploy_language_model(create_model())


class LateScale(nn.Module):
    """Reads positions that the cache does not shift, and only from position 20."""

    def forward(self, x):
        return x * (1 + torch.arange(x.shape[1])[:, None] // 20)


@pytest.mark.slow
def test_mismatch_at_a_late_position_is_a_fault_in_capture():
    model = create_tiny_model("llama")
    model.model.layers[0].mlp = nn.Sequential(model.model.layers[0].mlp, LateScale())
    with pytest.raises(
        actforge.InputError, match=r"first at model.layers.1.self_attn.\w+\. This is a fault in capture"
    ):
        deploy_language_model(model, "fp16")
