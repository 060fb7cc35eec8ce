from typing import Annotated

import typer

from .. import flags, output


@flags.define_command(flags.register_activations)
def run_command(
    target: flags.Bundles,
    source: flags.Model = None,
    peers: Annotated[str, typer.Option(help="What to time beside the engine.")] = "eager,compile,onnxruntime,fp16",
    shape: Annotated[str, typer.Option(metavar="smallest|usual|largest", help="Which shape to time.")] = "usual",
    seconds: Annotated[float, typer.Option(help="How long to time each.")] = 1.0,
) -> output.CommandOutput:
    """Time bundles beside PyTorch, torch.compile, ONNX Runtime and the FP16 engine."""
    from ... import bench

    bundles = bench(target, source, peers=peers, shape=shape, seconds=seconds)
    latencies = {str(bundle.path): latency for bundle in bundles if (latency := bundle.manifest.latency)}
    rows = [
        [
            path,
            item.name,
            latency.device,
            latency.shapes,
            f"{item.median_ms:.4g}",
            f"{item.p99_ms:.4g}",
            str(item.calls),
        ]
        for path, latency in latencies.items()
        for item in latency.timings
    ]
    notes = [f"{path}: {note}" for path, latency in latencies.items() for note in latency.notes]
    data = [{"path": path} | latency.model_dump() for path, latency in latencies.items()]
    return output.CommandOutput(
        data, ("Bundle", "What ran", "On", "Shapes", "Median ms", "p99 ms", "Calls"), rows, notes
    )
