from pathlib import Path
from typing import Annotated, Any

import typer

from .. import flags, output

Target = Annotated[Path, typer.Argument(help="A bundle, a directory of bundles, or an ONNX file.", show_default=False)]


@flags.define_command(flags.parse_engine_flags, flags.parse_shape_flags, flags.register_activations)
def run_command(target: Target, out: flags.Out = None, **options: Any) -> output.CommandOutput:
    """Build engines from bundles, or from any ONNX file."""
    from ... import build

    return output.summarize_bundles(lambda: build(target, out=out, **options))
