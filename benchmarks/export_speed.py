"""Time `actforge export` at FP32 and torch.onnx.export, each as a subprocess. Then build and validate the bundle."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile

from measure import ACTFORGE, BENCHMARKS_DIRECTORY, print_header, print_row, run_process

MODELS = {
    "hf:HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "hf:google/flan-t5-small": "AutoModelForSeq2SeqLM",
    "hf:google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "hf:cross-encoder/ms-marco-MiniLM-L6-v2": "AutoModelForSequenceClassification",
    "hf:google/vit-base-patch16-224": "AutoModelForImageClassification",
    "timm:mobilenetv3_small_100.lamb_in1k": "",
    "timm:efficientnet_b0.ra_in1k": "",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="substrings of model names; default: all")
    parser.add_argument("--no-verdict", action="store_true")
    args = parser.parse_args()
    print_header("Model", "torch.onnx.export", "actforge export", "Speed-up", "Relative error")
    for source, auto_class in MODELS.items():
        if args.only and not any(pattern in source for pattern in args.only):
            continue
        with tempfile.TemporaryDirectory() as directory:
            stock_result = run_process(
                sys.executable,
                BENCHMARKS_DIRECTORY / "peers/stock_export.py",
                source,
                f"{directory}/stock.onnx",
                auto_class,
            )
            actforge_result = run_process(*ACTFORGE, "export", source, "--precision", "fp32", "--out", directory)
            error = ""
            if not args.no_verdict:
                run_process(*ACTFORGE, "build", directory)
                verdict = json.loads(run_process(*ACTFORGE, "validate", directory, "--json").out)["bundles"][0][
                    "verdict"
                ]
                error = f"{max(c['value'] for c in verdict['checks'] if c['measure'] == 'relative error'):.1e}"
        times = (f"{item.seconds:.1f} s" for item in (stock_result, actforge_result))
        print_row(
            [
                source.rpartition("/")[2].removeprefix("timm:"),
                *times,
                f"{stock_result.seconds / actforge_result.seconds:.2f}",
                error,
            ]
        )


if __name__ == "__main__":
    main()
