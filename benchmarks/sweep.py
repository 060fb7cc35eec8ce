"""Deploy a small configuration of each architecture family at FP16, and check it on unseen inputs and shapes.

The weights are random. Where actforge fails, the stock exporter and TensorRT-RTX are tried with the same shapes.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import checkpoint_families
import diffusion_models
import language_models
import numpy as np
import timm
import torch
import torchvision
import transformers
import yolo_models
from measure import print_header, print_row

import actforge
from actforge.runtime.engine.builder import EngineBuilder
from actforge.runtime.shapes import InputSpec

InputFactory = Callable[[int, int], dict[str, torch.Tensor]]
"""Maps a sample count and a seed to inputs. The seed also sets the sequence length."""
SAMPLE_COUNT, IMAGE_SIZE, VOCABULARY_SIZE = 16, 64, 128
MAX_ERROR = 0.02
"""Twice FP16's budget."""

TIMM = {
    **{name: {} for name in ("test_resnet", "test_efficientnet", "test_byobnet", "test_nfnet", "test_convnext")},
    **{name: {} for name in ("mobilenetv3_small_050", "regnetx_002", "lcnet_035", "ghostnet_050", "repghostnet_050")},
    **{name: {} for name in ("dla46_c", "starnet_s050", "mobilevit_xxs", "edgenext_xx_small", "efficientvit_b0")},
    "test_vit": {"img_size": IMAGE_SIZE},
    "deit_tiny_distilled_patch16_224": {"img_size": IMAGE_SIZE, "depth": 2},
    "eva02_tiny_patch14_224": {"img_size": IMAGE_SIZE, "depth": 2},
    "cait_xxs24_224": {"img_size": IMAGE_SIZE, "depth": 2},
    "xcit_nano_12_p16_224": {"depth": 2},
    "pit_ti_224": {"img_size": IMAGE_SIZE, "depth": [1, 1, 1]},
    "swin_tiny_patch4_window7_224": {"img_size": IMAGE_SIZE, "depths": (2, 2), "num_heads": (3, 6), "window_size": 4},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1)},
    "poolformer_s12": {},
    "resmlp_12_224": {"img_size": IMAGE_SIZE},
}
TORCHVISION = (
    *("squeezenet1_1", "shufflenet_v2_x0_5", "mnasnet0_5", "mobilenet_v2", "resnet18"),
    "lraspp_mobilenet_v3_large",
)
TEXT_TASKS = {
    **dict.fromkeys(("bert", "roberta", "distilbert", "albert", "electra", "deberta-v2", "mpnet"), "MaskedLM"),
    **dict.fromkeys(("modernbert", "roformer", "convbert", "esm"), "MaskedLM"),
    **dict.fromkeys(("gpt2", "gpt_neox", "opt", "bloom", "falcon", "llama", "qwen3", "gemma2", "phi"), "CausalLM"),
    **dict.fromkeys(("olmo2", "starcoder2", "mixtral"), "CausalLM"),
    **dict.fromkeys(("t5", "bart", "mbart", "marian", "m2m_100", "pegasus"), "Seq2SeqLM"),
}
TEST_MODELS = {
    "gemma3": lambda: language_models.create_tiny_model("gemma3", vocab_size=VOCABULARY_SIZE, use_cache=False),
    "mistral3": lambda: language_models.create_tiny_model("mistral3", vocab_size=VOCABULARY_SIZE, use_cache=False),
    "phi3-longrope": lambda: language_models.create_rotary_model("phi3", vocab_size=VOCABULARY_SIZE),
    "llama-dynamic": lambda: language_models.create_rotary_model(
        "llama", vocab_size=VOCABULARY_SIZE, max_position_embeddings=64
    ),
}
"""Language models whose configuration the tests define."""
MEDIA_TASKS = {
    "dinov2": ("ImageClassification", {}),
    "yolos": ("ObjectDetection", {"image_size": [IMAGE_SIZE, IMAGE_SIZE], "num_detection_tokens": 10}),
    "segformer": ("SemanticSegmentation", {"depths": [1, 1, 1, 1], "num_attention_heads": [1, 2, 5, 8]}),
    "glpn": ("DepthEstimation", {"depths": [1, 1, 1, 1], "num_attention_heads": [1, 2, 5, 8]}),
    **dict.fromkeys(("wav2vec2", "hubert"), ("CTC", {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16})),
}
YOLO_PARAMS = {
    **{name: {} for name in ("yolov5n", "yolov8n", "yolo11n", "yolo12n")},
    **{name: {"nms": False} for name in ("yolov10n", "yolo26n")},
}
DIFFUSION_MODELS = {
    "unet": (diffusion_models.create_stable_diffusion, "unet", "forward", diffusion_models.PROMPTS),
    "dit": (diffusion_models.create_dit_pipeline, "transformer", "forward", range(8)),
    "vae": (diffusion_models.create_stable_diffusion, "vae", "decode", diffusion_models.PROMPTS),
}
"""Each one's pipeline, attribute and method, and the pipeline's prompts or classes."""
MAX_UNMATCHED_FRACTION = 0.05
"""FP16's limit on the detections that vanish or appear."""
CONFIG_OVERRIDES = {
    **{
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "head_dim": 16,
    },
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 66, "embedding_size": 64},
    **{"ffn_dim": 128, "word_embed_proj_dim": 64, "hidden_dim": 128, "d_ff": 128, "num_decoder_layers": 2},
    **{"decoder_layers": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "decoder_attention_heads": 4},
    **{"decoder_vocab_size": VOCABULARY_SIZE},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "image_size": IMAGE_SIZE, "use_cache": False},
}
FAMILIES = [
    *(f"timm:{x}" for x in TIMM),
    *(f"torchvision:{x}" for x in TORCHVISION),
    *(f"hf:{x}" for x in TEXT_TASKS | TEST_MODELS | MEDIA_TASKS),
    *(f"checkpoint:{x}" for x in checkpoint_families.CHECKPOINTS),
    *(f"ultralytics:{x}" for x in YOLO_PARAMS),
    *(f"diffusers:{x}" for x in DIFFUSION_MODELS),
]


def create_image_factory(name: str) -> InputFactory:
    def create_inputs(count: int, seed: int) -> dict[str, torch.Tensor]:
        torch.manual_seed(seed)
        coarse = torch.nn.functional.interpolate(torch.randn(count, 3, 4, 4), size=IMAGE_SIZE, mode="bilinear")
        return {name: coarse + torch.randn(count, 3, IMAGE_SIZE, IMAGE_SIZE) / 2}

    return create_inputs


def create_token_factory(has_decoder: bool) -> InputFactory:
    def create_inputs(count: int, seed: int) -> dict[str, torch.Tensor]:
        torch.manual_seed(seed)
        ids = torch.randint(3, VOCABULARY_SIZE, (count, 24 + 13 * seed))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | (
            {"decoder_input_ids": ids.flip(1)} if has_decoder else {}
        )

    return create_inputs


def create_audio_inputs(count: int, seed: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(seed)
    return {"input_values": torch.randn(count, 4000)}


def create_model(family: str) -> tuple[torch.nn.Module, InputFactory]:
    library, name = family.split(":")
    torch.manual_seed(0)
    if library == "timm":
        return timm.create_model(name, num_classes=10, **TIMM[name]), create_image_factory("x")
    if library == "torchvision":
        options = {"weights_backbone": None} if "lraspp" in name else {}
        return torchvision.models.get_model(name, num_classes=10, **options), create_image_factory(
            "input" if options else "x"
        )
    if name in TEST_MODELS:
        return TEST_MODELS[name](), create_token_factory(has_decoder=False)
    task, overrides = MEDIA_TASKS.get(name) or (TEXT_TASKS[name], {})
    default_config = transformers.AutoConfig.for_model(name)
    sizes = {
        key: x
        for key, x in CONFIG_OVERRIDES.items()
        if hasattr(default_config, key) and (name, key) != ("falcon", "head_dim")
    }
    config = transformers.AutoConfig.for_model(name, **sizes | overrides)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, attn_implementation="eager")
    return model, create_token_factory(
        task == "Seq2SeqLM"
    ) if name in TEXT_TASKS else create_audio_inputs if task == "CTC" else create_image_factory("pixel_values")


def initialize_model(model: torch.nn.Module, create_inputs: InputFactory) -> torch.nn.Module:
    """Populate the BatchNorm running statistics as training would, and reinitialize any zero-initialized head."""
    norms = [module for module in model.eval().modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    for layer in (
        module for module in model.modules() if isinstance(module, torch.nn.Linear) and not module.weight.any()
    ):
        layer.reset_parameters()
    for norm in norms:
        norm.train().momentum = None
    if norms:
        model(**create_inputs(4 * SAMPLE_COUNT, 3))
    return model.eval()


def get_first_output(outputs: Any) -> torch.Tensor:
    return (
        outputs
        if isinstance(outputs, torch.Tensor)
        else next(iter(outputs.values() if isinstance(outputs, dict) else outputs))
    )


def measure_unseen_error(run: Callable[..., Any], model: torch.nn.Module, create_inputs: InputFactory) -> float:
    pairs = [
        [get_first_output(f(**create_inputs(count, seed))) for f in (run, model)] for count, seed in ((1, 1), (3, 2))
    ]
    return float(np.max([float((actual - expected).norm() / expected.norm()) for actual, expected in pairs]))


def can_build_with_stock_tools(model: torch.nn.Module, create_inputs: InputFactory, directory: Path) -> bool:
    example = create_inputs(2, 0)
    axes = {name: {0: (1, 2, 4)} | ({} if x.is_floating_point() else {1: (1, 24, 64)}) for name, x in example.items()}
    dynamic = {name: dict.fromkeys(input_axes, torch.export.Dim.DYNAMIC) for name, input_axes in axes.items()}
    profile = [
        InputSpec.from_axes(k, "", [axes[k].get(*item) for item in enumerate(x.shape)]) for k, x in example.items()
    ]
    with contextlib.suppress(Exception), EngineBuilder("rtx", allow_cross_build=True) as builder:
        torch.onnx.export(model, (), directory / "stock.onnx", kwargs=example, dynamic_shapes=dynamic, verbose=False)
        return bool(builder.build_file(directory / "stock.onnx", [profile], Path(os.devnull), {}))
    return False


def benchmark_yolo(name: str, directory: Path) -> tuple[str, str]:
    """Compare the detections on unseen photos with those of `predict`."""
    model, params, photos = yolo_models.create_yolo(name), YOLO_PARAMS[name], yolo_models.create_photos(12, seed=1)
    try:
        result = actforge.deploy(model, data=yolo_models.create_photos(SAMPLE_COUNT), params=params, out=directory)
    except actforge.ActforgeError as error:
        return "refused", describe_refusal(error)
    with actforge.load(result) as run:
        unmatched_count, count = yolo_models.compare_with_predict(run, model, photos, MAX_ERROR, **params)
    is_correct = count and unmatched_count <= MAX_UNMATCHED_FRACTION * count
    return "deploys" if is_correct else "WRONG", f"{unmatched_count} of {count} detections differ"


def benchmark_diffusion(name: str, directory: Path) -> tuple[str, str]:
    """Deploy from a recording at two batch sizes, and compare the pipeline's images on unseen prompts at a third."""
    create_pipeline, attribute, method, prompts = DIFFUSION_MODELS[name]
    pipeline, prompts = create_pipeline(), list(prompts)
    model, expected = getattr(pipeline, attribute), diffusion_models.generate_images(pipeline, prompts[-2:], 2, 7)
    with actforge.record_inputs(getattr(model, method)) as recording:
        diffusion_models.generate_images(pipeline, prompts[:1], 0, 4)
        diffusion_models.generate_images(pipeline, prompts[1:5], 1, 4)
    try:
        result = actforge.deploy(model, data=recording, out=directory)
    except actforge.ActforgeError as error:
        return "refused", describe_refusal(error)
    setattr(pipeline, attribute, actforge.load_module(result, like=model))
    actual = diffusion_models.generate_images(pipeline, prompts[-2:], 2, 7)
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return "deploys" if error <= MAX_ERROR else "WRONG", f"{error:.2%}"


def benchmark_checkpoint(name: str, directory: Path) -> tuple[str, str]:
    """Deploy it by name, and compare its results for unseen texts or images with those of its own library."""
    with contextlib.chdir(directory):
        torch.manual_seed(0)
        items, run_library = checkpoint_families.CHECKPOINTS[name]()
        try:
            result = actforge.deploy("hf:model", data=items[:SAMPLE_COUNT])
        except actforge.ActforgeError as error:
            return "refused", describe_refusal(error)
        with actforge.load(result) as run:
            actual = torch.from_numpy(run(items[SAMPLE_COUNT:]))
    expected = torch.cat(list(map(run_library, items[SAMPLE_COUNT:])))
    error = float((actual - expected).norm() / expected.norm())
    return "deploys" if error <= MAX_ERROR else "WRONG", f"{error:.2%}"


def describe_refusal(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def benchmark_family(family: str, directory: Path) -> tuple[str, str]:
    if family.startswith("diffusers:"):
        return benchmark_diffusion(family.removeprefix("diffusers:"), directory)
    if family.startswith("checkpoint:"):
        return benchmark_checkpoint(family.removeprefix("checkpoint:"), directory)
    if family.startswith("ultralytics:"):
        return benchmark_yolo(family.removeprefix("ultralytics:"), directory)
    model, create_inputs = create_model(family)
    model = initialize_model(model, create_inputs)
    try:
        bundle = actforge.deploy(
            model, create_inputs(2, 0), data=create_inputs(SAMPLE_COUNT, 0), out=directory / "out"
        ).bundle
    except Exception as error:
        stock_outcome = "the stock tools fail too"
        if can_build_with_stock_tools(model, create_inputs, directory):
            fp16_model = copy.deepcopy(model).half()
            loss = measure_unseen_error(
                lambda **x: fp16_model(**{k: v.half() if v.is_floating_point() else v for k, v in x.items()}),
                model,
                create_inputs,
            )
            stock_outcome = f"the stock tools build it, and plain FP16 is {loss:.1%} off"
        return f"refused; {stock_outcome}", describe_refusal(error)
    with actforge.load(bundle) as run:
        error = measure_unseen_error(run, model, create_inputs)
    return "deploys" if error <= MAX_ERROR else "WRONG", f"{error:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--part", default="1/1", help="such as 2/3, to shard the families across processes")
    args, counts = parser.parse_args(), collections.Counter[str]()
    shard_number, shard_count = map(int, args.part.split("/"))
    print_header("Family", "Outcome", "Error on fresh inputs, or the reason", "Seconds")
    for family in args.families[shard_number - 1 :: shard_count]:
        with tempfile.TemporaryDirectory() as directory, torch.no_grad():
            start, (result, detail) = time.perf_counter(), benchmark_family(family, Path(directory))
        counts[result] += 1
        print_row([family, result, detail, f"{time.perf_counter() - start:.0f}"])
    print(dict(counts))


if __name__ == "__main__":
    main()
