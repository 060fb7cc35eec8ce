"""Accuracy, time and peak memory of actforge's defaults versus the ONNX Runtime and NVIDIA ModelOpt quantizers.

DATA holds photos/calibration, photos/evaluation, text/calibration.txt and text/evaluation.txt. JUDGE is a scorer that
shares no code with actforge: `JUDGE image|lm|encoder MODEL.onnx REPO` prints one line of JSON.

actforge's time is `deploy`, validation included. A peer's is torch.onnx.export, its quantizer and the engine build.
It calibrates on as many samples as actforge does.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
from measure import ACTFORGE, BENCHMARKS_DIRECTORY, ProcessResult, print_header, print_row, run_process
from PIL import Image
from transformers import AutoImageProcessor, AutoTokenizer

from actforge.runtime.bundle.directory import read_manifest


@dataclass
class Case:
    source: str
    kind: str
    precision: str = "int8"
    auto_class: str = ""

    @property
    def repo(self) -> str:
        return self.source.removeprefix("hf:").replace("timm:", "timm/")


CASES = [
    Case("timm:mobilenetv3_small_100.lamb_in1k", "image"),
    Case("timm:efficientnet_b0.ra_in1k", "image"),
    Case("timm:mobilenetv2_100.ra_in1k", "image"),
    Case("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "lm", auto_class="AutoModelForCausalLM"),
    Case("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "lm", "fp8", "AutoModelForCausalLM"),
    Case("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "lm", "int4", "AutoModelForCausalLM"),
    Case("hf:google/flan-t5-small", "encoder", "fp16", "AutoModelForTextEncoding"),
]
CALIBRATION_METHODS = {
    "onnxruntime": {"image": "Percentile", "lm": "MinMax"},
    "modelopt": {"image": "entropy", "lm": "entropy"},
}


def load_peer_samples(case: Case, data: Path, count: int | None = None) -> dict[str, np.ndarray]:
    """Load `count` images or windows of 256 tokens; by default 64 images or 16 windows."""
    count = count or (64 if case.kind == "image" else 16)
    if case.kind == "image":
        files = sorted(data.iterdir())
        images = [Image.open(file).convert("RGB") for file in files[:: len(files) // count][:count]]
        if case.source.startswith("hf:"):
            return dict(AutoImageProcessor.from_pretrained(case.repo)(images, return_tensors="np"))
        config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(case.source[5:]).to_dict())
        return {"x": np.stack(list(map(timm.data.create_transform(**config), images)))}
    tokenizer = AutoTokenizer.from_pretrained(case.repo)
    ids = np.array(tokenizer(data.read_text()[:60_000], add_special_tokens=False).input_ids[: count * 256])
    ids = ids.reshape(count, 256)
    if tokenizer.cls_token_id is not None:
        ids[:, 0], ids[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    extra_inputs = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {"input_ids": ids} | {name: array for name, array in extra_inputs.items() if name in tokenizer("a")}


def print_result_row(
    case: Case, tool: str, conversion: ProcessResult, model: Path, scorer: Path, fraction_with_head: str = ""
) -> None:
    scoring = run_process(sys.executable, scorer, case.kind, model, case.repo, check=False) if model.exists() else None
    if scoring is None or scoring.code:
        reason = ((scoring or conversion).err.strip().splitlines() or ["killed"])[-1][:90]
        print_row(
            [
                case.repo.partition("/")[2],
                tool,
                f"{'does not run' if scoring else 'fails'}: {reason}",
                "",
                "",
                conversion.resource_usage,
            ]
        )
        return
    score = json.loads(scoring.out)
    result = {
        "image": "agreement {agreement:.1%}",
        "lm": "perplexity {perplexity} against {perplexity_pytorch} (×{perplexity_ratio})",
        "encoder": "error {relative_error:.2%}",
    }[case.kind].format(**score)
    result += "" if score.get("survives_true_fp16", True) else "; breaks under real FP16 rounding"
    result += f"; exit {conversion.code}" if conversion.code else ""
    print_row(
        [
            case.repo.partition("/")[2],
            tool,
            result,
            f"{score[f'{case.precision}_share']:.1%}",
            fraction_with_head,
            conversion.resource_usage,
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("judge", type=Path)
    parser.add_argument("--modelopt-python", help="a Python with nvidia-modelopt[onnx], which pins other versions")
    parser.add_argument("--only", nargs="*", default=[""], help="substrings of model:precision, such as Instruct:int8")
    parser.add_argument("--peers", nargs="*", default=list(CALIBRATION_METHODS), choices=CALIBRATION_METHODS)
    args = parser.parse_args()
    peers = {name: args.modelopt_python if name == "modelopt" else sys.executable for name in args.peers}
    print_header("Model", "Tool", "Result", "Work at precision", "With the head", "Time, peak memory")
    for case in (case for case in CASES if any(pattern in f"{case.source}:{case.precision}" for pattern in args.only)):
        data = args.data / ("photos/calibration" if case.kind == "image" else "text/calibration.txt")
        with tempfile.TemporaryDirectory() as name:
            directory, task = Path(name), ["--task", "feature-extraction"] * (case.kind == "encoder")
            options = ["--precision", case.precision, "--data", data, "--out", directory, "--json", *task]
            deployment = run_process(*ACTFORGE, "deploy", case.source, *options, check=False)
            fraction_with_head = "".join(
                f"{bundle['share']:.1%}" for bundle in json.loads(deployment.out).get("bundles", ())
            )
            print_result_row(
                case, "actforge", deployment, directory / case.precision / "model.onnx", args.judge, fraction_with_head
            )
            if not peers or case.precision in ("fp8", "int4"):
                continue
            stock_export_result = run_process(
                sys.executable,
                BENCHMARKS_DIRECTORY / "peers/stock_export.py",
                case.source,
                directory / "stock.onnx",
                case.auto_class,
            )
            np.savez(
                directory / "samples.npz",
                **load_peer_samples(case, data, read_manifest(directory / case.precision).calibration_samples),
            )
            for tool, python in peers.items():
                if python:
                    method, output_path = CALIBRATION_METHODS[tool].get(case.kind, "fp16"), directory / f"{tool}.onnx"
                    files = directory / "stock.onnx", directory / "samples.npz", output_path
                    conversion = run_process(
                        python, BENCHMARKS_DIRECTORY / "peers/quantize.py", tool, method, *files, check=False
                    )
                    engine_build = run_process(
                        sys.executable,
                        BENCHMARKS_DIRECTORY / "peers/stock_build.py",
                        output_path,
                        directory / "stock.engine",
                        check=False,
                    )
                    conversion.seconds += stock_export_result.seconds + engine_build.seconds
                    conversion.peak_bytes = max(
                        step.peak_bytes for step in (stock_export_result, conversion, engine_build)
                    )
                    print_result_row(
                        case,
                        f"{tool}, {method}{'; no engine' * bool(engine_build.code)}",
                        conversion,
                        output_path,
                        args.judge,
                    )


if __name__ == "__main__":
    main()
