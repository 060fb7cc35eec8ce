from .. import flags, output


@flags.define_command(flags.register_activations)
def run_command() -> output.CommandOutput:
    """List the catalog, with formulas, parameters and mobile counterparts."""
    from ... import CATALOG

    entries = CATALOG.values()
    data = [{key: getattr(entry, key) for key in ("name", "kind", "formula", "params", "mobile")} for entry in entries]
    formulas = [f"{e.formula}, with {output.format_params(e.params)}" if e.params else e.formula for e in entries]
    rows = [[e.name, e.kind, e.mobile or "", formula] for e, formula in zip(entries, formulas, strict=True)]
    return output.CommandOutput(data, ("Name", "Kind", "Mobile counterpart", "Formula"), rows)
