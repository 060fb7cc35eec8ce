"""Deploy a tiny language model of each family with --generate, and compare its greedy tokens with Transformers'.

python benchmarks/families.py [--precision fp32,fp16] [FAMILY ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from language_models import FAMILIES, create_prompts, create_tiny_model, create_token_data, generate_greedy

import actforge

NEW_TOKEN_COUNT = 64


def benchmark_family(family: str, precisions: str, output_directory: Path) -> list[str]:
    model, prompt_ids = create_tiny_model(family, max_position_embeddings=128), create_prompts(1, 37, 5, 20)
    expected = [generate_greedy(model, prompt, NEW_TOKEN_COUNT) for prompt in prompt_ids]
    data = create_token_data(model)
    try:
        result = actforge.deploy(
            model,
            {"input_ids": data["input_ids"][:1]},
            generate=True,
            precision=precisions,
            data=data,
            out=output_directory,
        )
    except actforge.DeployError as error:
        result = error.result
    rows = [f"| {family} | | {error[:200]} | |" for error in result.errors]
    for bundle in (bundle for bundle in result.bundles if bundle.manifest.verdict):
        with actforge.load(bundle, allow_failed=True) as loaded:
            match_count = sum(
                actual == reference
                for actual, reference in zip(loaded.generate(prompt_ids, NEW_TOKEN_COUNT), expected, strict=True)
            )
        status = "passed" if bundle.passed else bundle.manifest.failures[0]
        rows.append(f"| {family} | {bundle.manifest.precision} | {status} | {match_count} of {len(prompt_ids)} |")
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--precision", default="fp32,fp16,int8,int4")
    options = parser.parse_args()
    print("| Family | Precision | Verdict | Texts equal to Transformers' |\n|---|---|---|---|")
    for name in options.families:
        with tempfile.TemporaryDirectory() as temporary_directory:
            print(*benchmark_family(name, options.precision, Path(temporary_directory)), sep="\n", flush=True)
