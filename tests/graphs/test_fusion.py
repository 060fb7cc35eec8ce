"""Fusion rewrites: each preserves the output, and the compiler's kernel list shows the intended fusion."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FunctionModule,
    compute_relative_error,
    create_seeded,
    deploy_to_bundle,
    get_op_types,
    parse_onnx_text,
    run_bundle,
    sample_normal,
    simulate_graph,
)
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import actforge
from actforge.api.pipeline.stages import capture
from actforge.exporters.sources.base import ModuleSource
from actforge.exporters.sources.catalog_entry import create_reference_module
from actforge.graphs.fusion.attention import find_attentions
from actforge.graphs.fusion.layout import convert_to_sequence_first
from actforge.graphs.fusion.masks import remove_noop_masks
from actforge.graphs.fusion.projections import fold_attention_biases, fold_layer_biases
from actforge.graphs.fusion.standard_form import standardize_attentions


class Block(nn.Module):
    """LayerNorm followed by self-attention; `pattern` selects how the heads are split."""

    def __init__(self, pattern="separate", post_norm=False, width=64, heads=2):
        super().__init__()
        self.pattern, self.post_norm, self.heads = pattern, post_norm, heads
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        self.qkv, self.q, self.k, self.v = nn.Linear(width, 3 * width), *(nn.Linear(width, width) for _ in range(3))
        for parameter in self.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.3 * torch.randn_like(parameter)

    def split(self, y):
        batch, length, _ = y.shape
        if self.pattern == "packed":
            return self.qkv(y).reshape(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        if self.pattern == "interleaved":
            return self.qkv(y).reshape(batch, length, self.heads, -1).transpose(1, 2).chunk(3, -1)
        if self.pattern == "scrambled":  # Heads mix positions, so this must not match the standard split.
            return [layer(y).reshape(batch, self.heads, length, -1) for layer in (self.q, self.k, self.v)]
        return [layer(y).reshape(batch, length, self.heads, -1).transpose(1, 2) for layer in (self.q, self.k, self.v)]

    def forward(self, x):
        y = self.norm(x)
        q, k, v = self.split(y)
        if self.pattern == "sdpa":
            return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)) + x
        if self.pattern == "einsum":
            probabilities = torch.einsum("bhid,bhjd->bhij", q * 0.2, k).softmax(-1)
            return self.out(torch.einsum("bhij,bhjd->bhid", probabilities, v).transpose(1, 2).flatten(2)) + x
        scores = (q * 0.2) @ k.transpose(-1, -2)
        scores = scores.tanh() if self.pattern == "capped" else scores  # The key bias then affects the output.
        merged = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return self.out(merged) + (y if self.post_norm else x)


class EncoderLayer(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=batch_first, norm_first=True)
        self.layer.self_attn.in_proj_bias.data.normal_(std=0.3)

    def forward(self, x):
        return self.layer(x) if self.layer.self_attn.batch_first else self.layer(x.transpose(0, 1)).transpose(0, 1)


def capture_graph(module, example, shapes=(None, None, None)):
    source = ModuleSource("module", module, torch.from_numpy(example))
    return capture.capture_fp32_graph(source, source.create_profile(shapes))[0]


def compute_fake_means(model, axes):
    return {value.name: 0.5 * sample_normal(64, seed=3) for value in axes}


@pytest.mark.parametrize(
    ("pattern", "post_norm", "is_rewritten"),
    [
        ("separate", True, True),
        ("packed", False, True),
        ("interleaved", False, True),
        ("scrambled", False, False),
        ("capped", False, False),
    ],
)
def test_attention_bias_removal_preserves_the_output(pattern, post_norm, is_rewritten):
    module, x = create_seeded(lambda: Block(pattern, post_norm)), sample_normal(3, 7, 64, seed=1) + 0.5
    model = capture_graph(module, sample_normal(2, 7, 64))
    assert bool(fold_attention_biases(model, compute_fake_means)) == is_rewritten
    attentions = find_attentions(model.graph)
    assert [attention.is_bias_free for attention in attentions] == [True] * is_rewritten
    convert_to_sequence_first(model, [attention.query.layer.node.name for attention in attentions])
    assert compute_relative_error(simulate_graph(model, x=x), module(torch.from_numpy(x)).detach()) < 1e-5


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: EncoderLayer(batch_first=True),
        pytest.param(lambda: EncoderLayer(batch_first=False), marks=pytest.mark.slow),
        pytest.param(lambda: Block("sdpa"), marks=pytest.mark.slow),
        pytest.param(lambda: Block("einsum"), marks=pytest.mark.slow),
    ],
)
def test_attention_is_matched_however_it_is_written(create_module):
    module, x = create_seeded(create_module), sample_normal(3, 5, 64, seed=1)
    model = capture_graph(module, sample_normal(2, 7, 64), [{"x": (n, 2 * n, 64)} for n in (1, 2, 8)])
    standardize_attentions(model)
    fold_attention_biases(model, compute_fake_means)
    fold_layer_biases(model, compute_fake_means, pinned=())
    assert [attention.is_bias_free for attention in find_attentions(model.graph)] == [True]
    assert all(node.inputs[0].producer().op_type == "MatMul" for node in model.graph if node.op_type == "Relu")
    assert compute_relative_error(simulate_graph(model, x=x), module(torch.from_numpy(x)).detach()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_no_kernel_runs_between_projections_and_attention(precision):
    module = create_seeded(lambda: nn.Sequential(Block(width=256, heads=4), Block(width=256, heads=4)))
    shapes = {"opt_shapes": "input:64x32x256", "max_shapes": "input:512x32x256", "gpu": "sm89"}
    bundle = deploy_to_bundle(
        module, sample_normal(64, 32, 256), precision, budget=0.3 if precision != "fp16" else None, **shapes
    )
    plan = bundle.manifest.plan
    assert (plan.fused_attention_count, plan.attentions, plan.holds_for_engine) == (2, 2, True)
    preceding_kernels = [
        plan.kernels[index - 1] for index, kernel in enumerate(plan.kernels) if kernel.kind == "attention"
    ]
    assert [(kernel.kind, kernel.computes_in, len(kernel.modules)) for kernel in preceding_kernels] == [
        ("product", precision, 3)
    ] * 2
    following_kinds = [plan.kernels[i + 1].kind for i, kernel in enumerate(plan.kernels) if kernel.kind == "attention"]
    assert following_kinds == ["product"] * 2
    x = sample_normal(3, 32, 256, seed=1)
    assert compute_relative_error(run_bundle(bundle, x), module(torch.from_numpy(x)).detach()) < (
        0.003 if precision == "fp16" else 0.05
    )


@pytest.mark.slow
def test_sequence_first_layout_ends_before_a_head_that_writes_the_output():
    module = create_seeded(
        lambda: nn.Sequential(Block(width=128), Block(width=128), nn.LayerNorm(128), nn.Linear(128, 512))
    )
    shapes = {"opt_shapes": "input:64x32x128", "max_shapes": "input:64x32x128", "gpu": "l4"}
    kernels = deploy_to_bundle(module, sample_normal(64, 32, 128), "int8", budget=0.3, **shapes).manifest.plan.kernels
    assert (kernels[-1].kind, kernels[-1].writes) == ("product", ["fp32[2048,512]"])


STEPS = [
    *("Relu(#)", "Add(#, bias)", "MatMul(#, w)", "LayerNormalization(#, bias)", "Add(#, x)", "Mul(#, first)"),
    *("Add(#, table)", "LayerNormalization<axis=1>(#, table)", "Softmax<axis=1>(#)"),  # Position-dependent operators.
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(STEPS)), max_size=6), st.sampled_from([3, 4]))
def test_sequence_first_layout_preserves_the_output(steps, batch):
    names = ["first", *(f"t{index}" for index in range(len(steps)))]
    body = " ".join(
        f"{target} = {step.replace('#', source)}" for source, target, step in zip(names, names[1:], steps, strict=False)
    )
    signature = "g (float[N,4,4] x) => (float[N,4,4] y, float[N,4,4] first)"
    text = f"{signature} {{ first = MatMul(x, w) {body} y = Neg({names[-1]}) }}"
    model = parse_onnx_text(
        text,
        constants={"w": sample_normal(4, 4), "bias": sample_normal(4, seed=1), "table": sample_normal(4, 4, seed=2)},
    )
    model.graph[0].name, x = "start", sample_normal(batch, 4, 4, seed=3)
    expected = simulate_graph(model, x=x)
    convert_to_sequence_first(model, ["start"])
    np.testing.assert_allclose(simulate_graph(model, x=x), expected, rtol=1e-4, atol=1e-5)


NAN_GUARDED_SOFTMAX = "p = Softmax(masked) nan = IsNaN(p) safe = Where(nan, zero, p) y = MatMul(safe, x)"


@pytest.mark.parametrize(
    ("mask", "remaining_ops"),
    [
        ("size = Shape(s) all = Expand(yes, size) m = Where(all, zero, inf) masked = Add(s, m)", set()),
        ("m = Where(keep, zero, least) masked = Add(s, m)", {"Add"}),
        ("m = Where(keep, zero, inf) masked = Add(s, m)", {"Add", "IsNaN"}),
        ("m = Where(keep, zero, least) once = Add(s, m) masked = Add(once, m)", {"Add", "IsNaN"}),
        ("masked = Add(s, x)", {"Add", "IsNaN"}),
    ],
)
def test_only_no_op_masks_and_redundant_nan_guards_are_removed(mask, remaining_ops):
    text = f"g (float[4,4] x, bool[4,4] keep) => (float[4,4] y) {{ s = MatMul(x, x) {mask} {NAN_GUARDED_SOFTMAX} }}"
    scalars = {"zero": 0, "inf": -np.inf, "least": np.finfo(np.float32).min}
    model = parse_onnx_text(text, constants={name: np.float32(x) for name, x in scalars.items()} | {"yes": np.True_})
    for node in model.graph:
        node.outputs[0].shape = node.outputs[0].shape if node.op_type == "Shape" else ir.Shape([4, 4])
    feed = {"x": sample_normal(4, 4), "keep": np.tri(4, k=-1, dtype=bool)}
    expected = simulate_graph(model, **feed)
    remove_noop_masks(model.graph)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    assert {node.op_type for node in model.graph} & {"Add", "IsNaN"} == remaining_ops
    np.testing.assert_array_equal(simulate_graph(model, **feed), expected)


@pytest.mark.slow
def test_activations_fuse_into_linear_and_convolution_layers():
    """Snake is excluded, since TensorRT-RTX fuses no trigonometric function into a layer."""
    names = [name for name, entry in actforge.CATALOG.items() if entry.elementwise and name != "snake"]

    def sum_branches(x, *parts):
        pixels = x.flatten(2).unbind(2)  # Layers that read the same tensor would be merged.
        return sum(part(x) for part in parts[::2]).mean((2, 3)) + sum(map(nn.Module.__call__, parts[1::2], pixels))

    def build_model():

        pairs = [(nn.Conv2d(16, 16 + 8 * n, 1), nn.Linear(16, 16 + 8 * n)) for n in range(len(names))]
        return FunctionModule(
            sum_branches,
            *(
                nn.Sequential(
                    layer, create_reference_module(actforge.CATALOG[name], 1, actforge.CATALOG[name].resolve({})), last
                )
                for name, (conv, linear) in zip(names, pairs, strict=True)
                for layer, last in (
                    (conv, nn.Conv2d(conv.out_channels, 8, 1)),
                    (linear, nn.Linear(linear.out_features, 8)),
                )
            ),
        )

    module, x = create_seeded(build_model), 8 * sample_normal(4, 16, 5, 4, seed=1)
    bundle = deploy_to_bundle(module, 8 * sample_normal(32, 16, 5, 4))
    unfused_modules = {
        name for kernel in bundle.manifest.plan.kernels if kernel.kind == "other" for name in kernel.modules
    }
    assert not {name for name in unfused_modules if name.endswith(".1") and name.count(".") == 2}
    assert bundle.manifest.plan.fused_activations == bundle.manifest.plan.activations > 0
    assert compute_relative_error(run_bundle(bundle, x), module(torch.from_numpy(x)).detach()) < 0.003


def test_hardswish_and_the_mean_of_a_squeeze_excitation_are_one_kernel():
    def forward(x, expand, depthwise, activation, excite, project):
        y = activation(depthwise(expand(x)))
        return project(y * excite(y.mean((2, 3), keepdim=True)).sigmoid())

    def build_model():
        layers = nn.Conv2d(16, 96, 1), nn.Conv2d(96, 96, 3, padding=1, groups=96)
        return FunctionModule(forward, *layers, nn.Hardswish(), nn.Conv2d(96, 96, 1), nn.Conv2d(96, 16, 1))

    bundle = deploy_to_bundle(create_seeded(build_model), sample_normal(8, 16, 32, 32))
    (kernel,) = (kernel for kernel in bundle.manifest.plan.kernels if "parts.2" in kernel.modules)
    assert bundle.passed and sorted(text.endswith(",96,1,1]") for text in kernel.writes) == [False, True]


def test_frozen_batch_norm_folds_into_its_convolution():

    module = create_seeded(lambda: nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), FrozenBatchNorm2d(8)))
    for buffer in module.buffers():
        buffer.uniform_(0.5, 2)
    bundle = deploy_to_bundle(module, sample_normal(8, 3, 6, 6), "fp32")
    assert bundle.passed
    assert get_op_types(bundle) == ["Conv"]


def test_hard_sigmoid_near_zero_needs_no_fp32():
    module = create_seeded(lambda: nn.Sequential(nn.Linear(16, 16), nn.Hardsigmoid()))
    module[0].weight.data *= 0.01
    module[0].bias.data.fill_(-2.99)
    bundle, x = deploy_to_bundle(module, sample_normal(64, 16)), sample_normal(8, 16, seed=1)
    assert get_op_types(bundle) == ["Cast", "Gemm", "Clip", "Cast"]
    assert compute_relative_error(run_bundle(bundle, x), module(torch.from_numpy(x)).detach()) < 0.002
