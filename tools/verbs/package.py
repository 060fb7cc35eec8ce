from pathlib import Path
from typing import Annotated

import typer

from .. import flags, output


@flags.define_command()
def run_command(
    target: flags.Bundles,
    triton: Annotated[Path, typer.Option(metavar="REPO", help="The model repository to write into.")],
    name: Annotated[str | None, typer.Option(help="The model's name. Default: its source and precision.")] = None,
) -> output.CommandOutput:
    """Write bundles into a model repository for Triton Inference Server."""
    from ... import package

    data = [
        {key: str(value) for key, value in vars(item).items()} for item in package(target, triton=triton, name=name)
    ]
    return output.CommandOutput(
        data, ("Bundle", "Model", "Backend", "Note", "Version"), [list(item.values()) for item in data]
    )
