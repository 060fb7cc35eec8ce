"""Let a padded convolution consume shifted quantized values without a Pad node, which needs separate kernels.

The convolution pads with quantized 0 instead of the shift. The resulting difference in each output is a constant:

    Conv(Q(Pad(x) + shift))    ->    Conv(Q(x + shift), pads) + border
"""

from __future__ import annotations

import functools

import numpy as np

from ...layers import WeightedLayer


def has_fixed_border(layer: WeightedLayer) -> bool:
    shapes = layer.input.shape, layer.output.shape
    is_static = all(shape is not None and all(isinstance(size, int) for size in shape[2:]) for shape in shapes)
    return is_static and layer.node.op_type == "Conv" and any(layer.pads)


def compute_border_correction(
    layer: WeightedLayer, weights: np.ndarray, shift: np.ndarray, input_sizes: tuple[int, ...]
) -> np.ndarray:
    """Return (outputs, height, width) for `input_sizes`. `weights` are dequantized, in the layer's matrix layout."""
    kernel, attributes = layer.get_weights().shape[2:], layer.node.attributes
    by_tap = (
        (weights * layer.expand_to_columns(shift)[:, None, :])
        .reshape(len(layer.get_weights()), -1, np.prod(kernel))
        .sum(1)
    )
    strides, dilations = (attributes.get_ints(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    in_bounds, output_sizes = [], []
    for axis, (size, taps, stride, dilation) in enumerate(zip(input_sizes, kernel, strides, dilations, strict=True)):
        pad_begin, pad_end = layer.pads[axis], layer.pads[axis + len(kernel)]
        starts = np.arange(-pad_begin, size + pad_end - (taps - 1) * dilation, stride)
        input_indices = np.arange(taps)[:, None] * dilation + starts
        in_bounds.append((input_indices >= 0) & (input_indices < size))
        output_sizes.append(len(starts))
    is_padding = ~functools.reduce(np.kron, in_bounds)
    return (by_tap @ is_padding).reshape(-1, *output_sizes).astype(np.float32)
