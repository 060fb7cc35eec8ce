"""`hf:REPO@REVISION`, against an offline Hugging Face cache whose commits differ in every file."""

import hashlib
import pathlib
import shutil

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers
from language_models import create_byte_tokenizer, create_tiny_model
from tokenizers import normalizers

import actforge
from actforge.exporters.sources.loader import open_bundle_source, open_source

slow = pytest.mark.slow
FP32 = {"backend": "onnxruntime-cpu", "precision": "fp32"}
TEXTS = ["A", "The Sky", "snow is WHITE"]


@pytest.fixture(autouse=True)
def _use_offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def add_commit(repo, ref, *components):
    """Save `components` as a new commit, point `ref` at it, and return its hash."""
    root = pathlib.Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    commit = hashlib.sha1(f"{repo} {len(list(root.glob('snapshots/*')))}".encode()).hexdigest()
    for component in components:
        component.save_pretrained(str(root / "snapshots" / commit))
    if not (root / "snapshots" / commit / "config.json").exists():  # A download records this for an adapter.
        (root / ".no_exist" / commit).mkdir(parents=True)
        (root / ".no_exist" / commit / "config.json").touch()
    (root / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
    (root / "refs" / ref).write_text(commit)
    return commit


def create_version(number):
    """Odd versions have a tokenizer that converts to lower case."""
    model, tokenizer = create_tiny_model("llama", vocab_size=259, num_hidden_layers=1).model, create_byte_tokenizer()
    model.requires_grad_(False).norm.weight += number
    if number % 2:
        tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return model, tokenizer


def open_model(source, **options):
    return open_source(source, None, None, {}, None, False, **options)


def assert_is_version(source, model, tokenizer):
    expected = model(**tokenizer(TEXTS[1], return_tensors="pt")).last_hidden_state[0]
    np.testing.assert_allclose(source.run_library(TEXTS[1])[0], expected, atol=1e-5)


def test_revision_selects_every_file():
    versions = [create_version(number) for number in range(2)]
    main_commit, commit = (
        add_commit("org/model", "main", *versions[0]),
        add_commit("org/model", "refs/pr/1", *versions[1]),
    )
    sources = [open_model(f"hf:org/model{suffix}") for suffix in ("", "@refs/pr/1", f"@{commit}")]
    for source, version in zip(sources, (versions[0], versions[1], versions[1]), strict=True):
        assert_is_version(source, *version)
    assert [source.commit for source in sources] == [main_commit, commit, commit]
    add_commit("org/model", "v2", versions[1][0], versions[0][1])
    hashes = [source.weights_hash for source in (*sources, open_model("hf:org/model@v2"))]
    assert hashes[0] != hashes[1] == hashes[2] == hashes[3]
    assert_is_version(open_model("hf:org/model", tokenizer="org/model@refs/pr/1"), versions[0][0], versions[1][1])


def test_directory_name_may_contain_an_at_sign():
    for component in (version := create_version(1)):
        component.save_pretrained("model@v1")
    assert_is_version(source := open_model("hf:model@v1"), *version)
    assert source.commit is None
    shutil.move("model@v1", "model")
    with pytest.raises(actforge.InputError, match="local directory, so it has no revision 'v1'"):
        open_model("hf:model@v1")


@pytest.mark.parametrize(("suffix", "message"), [("@", "no revision after the @"), ("@v9", "'v9'")])
def test_unknown_revision_is_rejected(suffix, message):
    add_commit("org/model", "main", *create_version(0))
    with pytest.raises(actforge.InputError, match=message):
        open_model(f"hf:org/model{suffix}")


@slow
@pytest.mark.filterwarnings("ignore")
def test_reload_uses_the_recorded_commits_after_the_branches_move():
    model, tokenizer = create_version(1)
    base_commit = add_commit("org/base", "main", model, tokenizer)
    base_model = transformers.AutoModel.from_pretrained("org/base")
    model = peft.get_peft_model(base_model, peft.LoraConfig(init_lora_weights=False)).eval().requires_grad_(False)
    commit = add_commit("org/adapter", "v1", model)
    bundle = actforge.deploy("hf:org/adapter@v1", data=TEXTS, **FP32).bundle
    manifest = bundle.manifest
    assert (manifest.source, manifest.commit, len(manifest.weights)) == ("hf:org/adapter", commit, 64)
    assert manifest.params["base_commit"] == base_commit
    for repo, ref in (("org/base", "main"), ("org/adapter", "v1"), ("org/adapter", "main")):
        add_commit(repo, ref, *create_version(2))
    for user_source in (None, "hf:org/adapter"):
        assert_is_version(open_bundle_source(manifest, user_source, None), model, tokenizer)
    assert actforge.validate(bundle, eval_data=[text * 2 for text in TEXTS]).bundle.passed


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_revision_selects_sentence_modules(has_adapter):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    models = {}
    for number, (ref, mode) in enumerate((("main", "mean"), ("v1", "max"))):
        add_commit(f"org/base{number}", "main", *create_version(number))
        torch.manual_seed(number)
        layers = [modules.Transformer(f"org/base{number}"), modules.Pooling(32, mode), modules.Dense(32, 4)]
        models[ref] = SentenceTransformer(modules=layers, device="cpu")
        if has_adapter:
            models[ref].add_adapter(peft.LoraConfig(init_lora_weights=False))
        add_commit("org/model", ref, models[ref])
    source = open_model("hf:org/model@v1")
    np.testing.assert_allclose(source.run_library(TEXTS[1])[0], models["v1"].encode(TEXTS[1]), atol=1e-5)
