"""The stock pipeline's last step: build a TensorRT-RTX engine for batches of 1 to 32 and sequences of 1 to 512.

stock_build.py IN.onnx OUT.engine
"""

import sys
from pathlib import Path

import tensorrt_rtx as trt


def main(model: str, engine: str) -> None:
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(model):
        raise SystemExit(str(parser.get_error(0)))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for x in map(network.get_input, range(network.num_inputs)):
        shapes = ([size if size > 0 else bound[axis] for axis, size in enumerate(x.shape)] for bound in BOUNDS)
        profile.set_shape(x.name, *shapes)
    config.add_optimization_profile(profile)
    Path(engine).write_bytes(builder.build_serialized_network(network, config))


BOUNDS = (1, 1), (8, 128), (32, 512)

if __name__ == "__main__":
    main(*sys.argv[1:])
