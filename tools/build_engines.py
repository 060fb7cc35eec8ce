"""Build TensorRT engines from bundles or ONNX files: `actforge build` as a script."""

import sys

from actforge.tools.cli import main  # pyright: ignore[reportMissingImports]

if __name__ == "__main__":
    main(["build", *sys.argv[1:]])
