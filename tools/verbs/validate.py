from pathlib import Path
from typing import Annotated, Any

import typer

from .. import flags, output

NewSamples = Annotated[Path | None, typer.Option(help="New samples to validate it on, too.", show_default=False)]


@flags.define_command(flags.parse_runner_flags, flags.parse_data_flags, flags.register_activations)
def run_command(
    target: flags.Bundles,
    eval_data: NewSamples = None,
    source: flags.Model = None,
    metric: flags.Metric = None,
    **options: Any,
) -> output.CommandOutput:
    """Validate bundles: on the engine where there is a GPU, else in simulation."""
    from ... import validate

    return output.summarize_bundles(
        lambda: validate(target, metric=metric, eval_data=eval_data, source=source, **options)
    )
