"""Random operators: rejected if an output depends on them, and otherwise removed."""

import random
import re

import numpy as np
import onnx_ir as ir
import pytest
import torch
from support import FunctionModule, create_seeded, get_op_types, parse_onnx_text
from torch import nn
from torch.nn import functional

import actforge

EXAMPLE = torch.linspace(0.1, 0.9, 8).reshape(2, 4)
slow = pytest.mark.slow


def fill_view_with_noise(x):
    noise = torch.zeros_like(x)
    noise[:, :2].normal_()
    return x + noise


def add_noise_in_branch(x):
    return torch.cond(x.sum() > 0, lambda x: x + torch.rand_like(x), lambda x: x * 2, (x,))


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: x + torch.randn_like(x), "randn_like"),
        (lambda x: x * torch.rand(4), "rand"),
        (lambda x: x[:, torch.randperm(4)], "randperm"),
        (lambda x: x.bernoulli(), "bernoulli"),
        (lambda x: x.multinomial(1), "multinomial"),
        (lambda x: functional.dropout(x, 0.1), "dropout"),
        (lambda x: functional.rrelu(x, training=True), "rrelu"),
        (lambda x: functional.gumbel_softmax(x), "exponential_"),
        (lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "scaled_dot_product_attention"),
        (fill_view_with_noise, "normal_"),
        (lambda x: x + torch.randn(x.shape, generator=None), "randn"),
        (lambda x: x + torch.randn(x.shape, generator=torch.Generator()), "randn"),
    ],
)
def test_random_operator_is_rejected_with_its_module_and_line(function, operator):
    with pytest.raises(
        actforge.InputError, match=rf"random operator {operator} in module 0 at .*test_randomness.py:\d"
    ):
        actforge.export(nn.Sequential(FunctionModule(function)), EXAMPLE)


@slow
def test_random_operator_in_a_subgraph_is_rejected():
    with pytest.raises(actforge.InputError, match="random operator rand_like"):
        actforge.export(FunctionModule(add_noise_in_branch), EXAMPLE)


@pytest.mark.parametrize("function", [lambda x: x * random.random(), lambda x: x + np.random.rand()])
def test_host_random_number_is_rejected_with_its_line(function):
    with pytest.raises(actforge.InputError, match=r"of Python or NumPy at .*test_randomness.py:\d+: `.*x \* random"):
        actforge.export(FunctionModule(function), EXAMPLE)


class Sampler(nn.Module):
    def forward(self, x):
        self.last_noise = torch.randn_like(x)
        return {"mean": x * 2, "sample": x + self.last_noise}


def test_stored_noise_is_reported_as_randomness_and_not_as_state():
    with pytest.raises(actforge.InputError, match="random operator randn_like"):
        actforge.export(Sampler(), EXAMPLE)


@pytest.mark.parametrize("is_saved", [False, pytest.param(True, marks=slow)])
def test_random_output_that_is_not_selected_is_accepted(is_saved):
    model = FunctionModule(lambda x: {"mean": x * 2, "sample": x + torch.randn_like(x)})
    if is_saved:
        torch.export.save(torch.export.export(model, (EXAMPLE,)), "net.pt2")
    source = ("net.pt2",) if is_saved else (model, EXAMPLE)
    assert actforge.deploy(*source, precision="fp32", outputs=["mean"], backend="onnxruntime-cpu").passed


def test_unused_and_disabled_random_operators_are_accepted():
    def forward(x, dropout, attention):
        torch.rand([]), random.random(), x.abs().add(1).multinomial(1), torch.poisson(x.abs()).add_(1)
        x = functional.dropout(dropout(x), 0.0)[:, None]
        return attention(x, x, x)[0] + functional.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]

    model = create_seeded(
        lambda: FunctionModule(forward, nn.Dropout(), nn.MultiheadAttention(4, 2, 0.5, batch_first=True))
    )
    bundle = actforge.deploy(model.train(), EXAMPLE, precision="fp32", backend="onnxruntime-cpu").bundle
    assert bundle.passed
    assert not re.search("Random|Multinomial|Dropout", " ".join(get_op_types(bundle)))


@slow
def test_vae_is_accepted_with_its_mode_and_rejected_with_its_sample():
    import diffusers

    vae = create_seeded(lambda: diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4))
    example = torch.randn(1, 3, 8, 8)
    assert actforge.deploy(FunctionModule(lambda x, vae: vae(x).sample, vae), example, precision="fp32").passed
    with pytest.raises(actforge.InputError, match=r"randn .*diffusers.*, called at .*test_randomness.py"):
        actforge.export(FunctionModule(lambda x, vae: vae.encode(x).latent_dist.sample(), vae), example)


def save_onnx(body):
    constants = {"ratio": np.float32(0.5), "zero": np.float32(0), "yes": np.bool_(True), "no": np.bool_(False)}
    ir.save(parse_onnx_text(f"net (float[2, 4] x) => (float[2, 4] y) {{ {body} }}", constants=constants), "net.onnx")
    return "net.onnx"


@pytest.mark.parametrize(
    "expression",
    [
        "RandomNormalLike(x)",
        "RandomUniform<shape=[2, 4]>()",
        "Bernoulli(ratio)",
        "Multinomial<sample_size=4>(x)",
        "Dropout(x, ratio, yes)",
    ],
)
def test_random_onnx_node_is_rejected_by_name(expression):
    path = save_onnx(f"[sampler] noise = {expression}  scale = Cast<to=1>(noise)  y = Mul(x, scale)")
    with pytest.raises(actforge.InputError, match=rf"operator {re.match(r'\w+', expression)[0]} in node 'sampler'"):
        actforge.export(path)


def test_unused_and_disabled_onnx_nodes_are_accepted():
    path = save_onnx("noise = RandomNormalLike(x)  a = Dropout(x, ratio, no)  b = Dropout(a, zero, yes)  y = Relu(b)")
    bundle = actforge.deploy(path, precision="fp32").bundle
    assert (bundle.passed, get_op_types(bundle)) == (True, ["Relu"])
