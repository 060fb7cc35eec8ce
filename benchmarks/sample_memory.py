"""Peak memory of an INT8 deploy with some samples, and with ten times as many. All of them are used."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

from measure import ACTFORGE, print_header, print_row, run_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory tree with at least 500 images")
    parser.add_argument("--source", default="timm:mobilenetv2_100.ra_in1k")
    args = parser.parse_args()
    print_header("Photos", "Time", "Peak memory")
    for count in (50, 500):
        with tempfile.TemporaryDirectory() as directory:
            for index, photo in enumerate(sorted(args.photos.rglob("*.jpg"))[:count]):
                shutil.copy(photo, f"{directory}/{index}.jpg")
            options = ["--precision", "int8", "--data", directory, "--max-samples", count, "--out", f"{directory}/out"]
            result = run_process(*ACTFORGE, "deploy", args.source, *options)
        print_row([count, f"{result.seconds:.0f} s", f"{result.peak_bytes / 1e9:.2f} GB"])


if __name__ == "__main__":
    main()
