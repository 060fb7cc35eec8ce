from typing import Any

from .. import flags, output


@flags.define_command(
    flags.parse_precision_flags,
    flags.parse_data_flags,
    flags.parse_shape_flags,
    flags.parse_rule_flags,
    flags.parse_model_flags,
    flags.parse_stateful_flags,
    flags.parse_target_flags,
    flags.register_activations,
)
def run_command(
    source: flags.Source = None, everything: flags.AllEntries = False, **options: Any
) -> output.CommandOutput:
    """Write bundles with no engine or verdict yet. Needs no TensorRT."""
    from ... import export

    return output.summarize_bundles(lambda: export(flags.resolve_sources(source, everything), **options))
