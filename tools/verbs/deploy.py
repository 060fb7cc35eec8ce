from pathlib import Path
from typing import Annotated, Any

import typer

from ...runtime.errors import InputError
from .. import flags, output

Config = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Many models, precisions and GPUs, in place of SOURCE.")
]
Jobs = Annotated[int | None, typer.Option(help="With --config: models at a time. Default: 1, or all on Ray.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="With --config: run on this Ray cluster.")]


@flags.define_command(
    flags.parse_precision_flags,
    flags.parse_data_flags,
    flags.parse_shape_flags,
    flags.parse_rule_flags,
    flags.parse_model_flags,
    flags.parse_stateful_flags,
    flags.parse_engine_flags,
    flags.parse_runner_flags,
)
def run_command(
    source: flags.Source = None,
    everything: flags.AllEntries = False,
    config: Config = None,
    jobs: Jobs = None,
    ray: Ray = None,
    activations: flags.Activations = None,
    **options: Any,
) -> output.CommandOutput:
    """Export, build and validate."""
    from ... import deploy, deploy_matrix

    if config is None:
        if jobs is not None or ray:
            raise InputError("--jobs and --ray go with --config.")
        flags.register_activations(activations)
        return output.summarize_bundles(lambda: deploy(flags.resolve_sources(source, everything), **options))
    if source or everything:
        raise InputError("--config names its own sources, so it takes no SOURCE or --all.")
    options |= {"activations": activations} if activations else {}
    return output.summarize_bundles(lambda: deploy_matrix(config, jobs=jobs, ray=ray, **options))
