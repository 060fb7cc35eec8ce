"""PEFT adapters, as directories and as objects. The reference is always the unmerged PeftModel."""

import copy
import pathlib

import numpy as np
import peft
import pytest
import torch
import transformers
from language_models import create_byte_tokenizer, create_tiny_model
from support import compute_relative_error, create_seeded
from torch import nn

import actforge
from actforge.exporters.sources.adapters.merging import use_merged_layers
from actforge.exporters.sources.loader import open_source

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow
FP32 = {"backend": "onnxruntime-cpu", "precision": "fp32"}
TEXTS = ["a", "the sky", "snow is white"]
IDS = torch.randint(3, 90, (2, 9), generator=torch.Generator().manual_seed(0))


def create_trained_adapter(base_model, peft_type="LORA", **settings):
    model = peft.get_peft_model(base_model, peft.get_peft_config({"peft_type": peft_type} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 4
    return model.eval().requires_grad_(False)


def load_base_model(auto_class=transformers.AutoModelForCausalLM, config=None, **options):
    """Save a Llama with its tokenizer to `base`, and load it as a training script would."""
    create_tiny_model("llama", vocab_size=259, **config or {}).save_pretrained("base")
    create_byte_tokenizer().save_pretrained("base")
    return auto_class.from_pretrained(pathlib.Path("base").resolve(), **options)


def open_model(source, example=None, task=None):
    return open_source(source, example, None, {}, task, False)


def list_adapter_layers(module):
    return [name for name, layer in module.named_modules() if type(layer).__module__.startswith("peft.")]


def has_lora_nodes(bundle):
    return any("lora_" in node.name for node in bundle.load_model().graph)


def assert_merges_exactly(source, model, ids=IDS):
    feed, expected = {"input_ids": ids.numpy(), "attention_mask": np.ones_like(ids)}, model(ids).logits
    layer_names = list_adapter_layers(source.adapter)
    with use_merged_layers(source.adapter, lambda: source.run_reference(feed)):
        assert list_adapter_layers(source.adapter) == []
        assert compute_relative_error(source.run_reference(feed)[0], expected) < 1e-5
    assert list_adapter_layers(source.adapter) == layer_names != []


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [5, int(IDS[0, 0])]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"task_type": None},
        {"peft_type": "LOHA"},
        {"peft_type": "OFT", "oft_block_size": 4},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_saved_adapter_merges_into_tied_model(settings):
    base_model = load_base_model(config={"tie_word_embeddings": True}, use_cache=False)
    model = create_trained_adapter(base_model, **{"task_type": "CAUSAL_LM", "target_modules": ["v_proj"]} | settings)
    model.save_pretrained("adapter")
    source = open_model("hf:adapter")
    assert source.tokenizer.encode.name_or_path.endswith("base")
    assert_merges_exactly(source, model)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens", "lm_head"]}],
    ids=["frozen", "saved", "tuned"],
)
def test_added_tokens_resize_the_base_model(settings, is_tied):
    base_model = load_base_model(config={"tie_word_embeddings": is_tied})
    base_model.resize_token_embeddings(264, mean_resizing=False)
    model = create_trained_adapter(base_model, **{"task_type": "CAUSAL_LM", "target_modules": ["v_proj"]} | settings)
    model.save_pretrained("adapter")
    assert_merges_exactly(open_model("hf:adapter"), model, IDS + 174)


def test_resized_head_that_was_not_saved_is_rejected():
    base_model = load_base_model(config={"tie_word_embeddings": False})
    base_model.resize_token_embeddings(264, mean_resizing=False)
    model = create_trained_adapter(base_model, task_type="CAUSAL_LM", modules_to_save=["embed_tokens"])
    model.save_pretrained("adapter", save_embedding_layers=False)
    with pytest.raises(actforge.InputError, match=r"no weights for lm_head\.weight"):
        open_model("hf:adapter")


def test_adapter_replaces_a_head_of_another_size():
    auto_class = transformers.AutoModelForSequenceClassification
    load_base_model(auto_class, num_labels=2).save_pretrained("base")
    labels = {"id2label": dict(enumerate("abc")), "ignore_mismatched_sizes": True}
    model = create_trained_adapter(auto_class.from_pretrained("base", **labels), task_type="SEQ_CLS")
    model.save_pretrained("adapter")
    model.config.save_pretrained("adapter")
    assert_merges_exactly(source := open_model("hf:adapter"), model)
    assert source.output_metadata.labels == ["a", "b", "c"]


@slow
def test_classifier_adapter_takes_texts_without_a_saved_pad_id():
    base_model = load_base_model(transformers.AutoModelForSequenceClassification, {"pad_token_id": None}, num_labels=3)
    model, tokenizer = create_trained_adapter(base_model, task_type="SEQ_CLS"), create_byte_tokenizer()
    model.save_pretrained("adapter")
    expected = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    with actforge.load(actforge.deploy("hf:adapter", **FP32)) as loaded:
        np.testing.assert_allclose(loaded(TEXTS), expected, atol=1e-4)


@slow
def test_peft_model_deploys_merged_and_is_unchanged():
    # Weights of this size share their storage with the copy that is captured.
    base_model = create_tiny_model("llama", hidden_size=512, num_hidden_layers=1)
    model = create_trained_adapter(base_model, task_type="CAUSAL_LM", target_modules=["q_proj"], use_dora=True, r=2)
    state, layer_names = copy.deepcopy(model.state_dict()), list_adapter_layers(model)
    result = actforge.deploy(model, (IDS, torch.ones_like(IDS)), max_shapes="input_ids:2x16", **FP32)
    assert not has_lora_nodes(result.bundle)
    assert result.bundle.manifest.outputs[0].kind == "tokens"
    with actforge.load(result) as loaded:
        assert compute_relative_error(loaded(IDS, torch.ones_like(IDS)), model(IDS).logits) < 1e-4
    assert list_adapter_layers(model) == layer_names
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("state", ["merged", "disabled", "merged and disabled", "second adapter"])
def test_merge_follows_the_adapter_state(state):
    model = create_trained_adapter(create_tiny_model("llama", hidden_size=512), target_modules=["q_proj"], r=2)
    if state == "second adapter":
        model.add_adapter("second", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.set_adapter("second", inference_mode=True)
    if "merged" in state:
        model.merge_adapter()
    if "disabled" in state:
        model.disable_adapter_layers()
    weights = copy.deepcopy(model.state_dict())
    assert_merges_exactly(open_model(model, (IDS, torch.ones_like(IDS))), copy.deepcopy(model))
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())


@slow
def test_multihead_attention_adapter_deploys_and_is_unchanged():
    layer = create_seeded(lambda: nn.TransformerEncoderLayer(512, 2, 16))
    model, x = create_trained_adapter(layer, target_modules=["self_attn"], r=1, lora_alpha=0.1), torch.randn(2, 3, 512)
    weights = copy.deepcopy(model.state_dict())
    with actforge.load(actforge.deploy(model, x, **FP32)) as loaded:
        assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())
        assert compute_relative_error(loaded(x.numpy()), model(x)) < 1e-4


@pytest.mark.parametrize("target", ["self_attn", "linear1"])
def test_adapter_that_the_fast_path_ignores_is_rejected(target, request):
    layer = create_seeded(lambda: nn.TransformerEncoderLayer(16, 2, 16, batch_first=True))
    model, x = create_trained_adapter(layer, target_modules=[target]), torch.randn(2, 3, 16)
    with pytest.raises(actforge.InputError, match="fast path ignores the PEFT adapter"):
        actforge.deploy(model, x, **FP32)
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    torch.backends.mha.set_fastpath_enabled(False)
    with actforge.load(actforge.deploy(model, x, **FP32)) as loaded:
        assert compute_relative_error(loaded(x.numpy()), model(x)) < 1e-4


def test_inexact_merge_keeps_the_adapter_in_the_graph():
    model = create_trained_adapter(create_seeded(lambda: nn.Sequential(nn.Linear(8, 8))), target_modules=["0"])
    model.base_model.model[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    x = torch.randn(4, 8)
    with actforge.load(actforge.deploy(model, x, **FP32)) as loaded:
        assert has_lora_nodes(loaded.bundle)
        assert compute_relative_error(loaded(x.numpy()), model(x)) < 1e-5


@slow
@pytest.mark.parametrize("is_saved", [False, True])
def test_adapter_generates(is_saved):
    model = create_trained_adapter(load_base_model(), task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    model.save_pretrained("adapter")
    tokenizer = create_byte_tokenizer()
    arguments, options = (["hf:adapter"], {}) if is_saved else ([model], {"tokenizer": tokenizer})
    ids = model.generate(**tokenizer("the sky", return_tensors="pt"), max_new_tokens=8, do_sample=False)[0, 7:]
    with actforge.load(actforge.deploy(*arguments, generate=True, context=24, **options, **FP32)) as loaded:
        assert loaded.generate("the sky", 8) == tokenizer.decode(ids, skip_special_tokens=True)


@slow
def test_recorded_peft_model_is_merged_and_replaced():
    model = create_trained_adapter(create_seeded(lambda: nn.Sequential(nn.Linear(8, 8))), target_modules=["0"])
    with actforge.record_inputs(model) as recording:
        for x in torch.randn(4, 2, 8) * 2:
            model(x)
    bundle = actforge.deploy(model, data=recording, **FP32).bundle
    assert not has_lora_nodes(bundle)
    x = torch.randn(2, 8)
    assert compute_relative_error(actforge.load_module(bundle, like=model)(x).numpy(), model(x)) < 1e-5


def test_unmergeable_method_is_rejected_by_name():
    model = create_trained_adapter(load_base_model(), "PROMPT_TUNING", task_type="CAUSAL_LM", num_virtual_tokens=3)
    model.save_pretrained("adapter")
    with pytest.raises(actforge.InputError, match=r"PROMPT_TUNING.*PeftModel"):
        actforge.deploy("hf:adapter")
    with pytest.raises(actforge.InputError, match=r"can be merged.*PROMPT_TUNING"):
        actforge.deploy(model, {"input_ids": IDS}, generate=True)


@slow
def test_prompt_tuning_deploys_as_a_module():
    base_model = load_base_model(transformers.AutoModelForSequenceClassification)
    model = create_trained_adapter(base_model, "PROMPT_TUNING", task_type="SEQ_CLS", num_virtual_tokens=3)
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    with actforge.load(actforge.deploy(model, inputs, **FP32)) as loaded:
        assert compute_relative_error(loaded(**inputs), model(**inputs).logits) < 1e-4


@slow
@pytest.mark.parametrize("saved_by", ["sentence-transformers", "peft"])
def test_sentence_model_with_dora(saved_by):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    load_base_model(transformers.AutoModel).save_pretrained("base")
    SentenceTransformer(modules=[modules.Transformer("base"), modules.Pooling(32)]).save("st", create_model_card=False)
    model = SentenceTransformer("st", device="cpu")
    peft_model = create_trained_adapter(model[0].model, use_dora=True)
    if saved_by == "sentence-transformers":
        model.save("adapter", create_model_card=False)
        pathlib.Path("adapter/model.safetensors").unlink(missing_ok=True)
    peft_model.save_pretrained("adapter")
    result = actforge.deploy("hf:adapter", task="sentence-similarity", **FP32)
    assert not has_lora_nodes(result.bundle)
    with actforge.load(result) as loaded:
        np.testing.assert_allclose(loaded(TEXTS), model.encode(TEXTS), atol=1e-4)
