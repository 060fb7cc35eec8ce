"""Reductions without `dim`."""

import numpy as np
import pytest
import torch
from support import FunctionModule, create_seeded, deploy_to_bundle, run_bundle, sample_normal
from torch import nn

import actforge


def compute_corrected_reductions(x):
    return (
        *(x.amax(), x.amin(), x.amax(()), x.amin([], True), *x.aminmax(), x.sum().amax()),
        *((x > 1).amax(), (x * 9).long().amin(), x.argmax(keepdim=True), x.argmin(keepdim=True)),
        *(x.mean(None, keepdim=True), x.norm(keepdim=True), torch.linalg.norm(x, keepdim=True)),
        *(x.median(), x.where(x > -1, torch.nan).nanmedian(), *x.median(-1), x.median(0, keepdim=True).values),
    )


def compute_other_reductions(x):
    return (
        *(x.max(), x.min(), x.sum(), x.sum(None, keepdim=True), x.mean(), x.tanh().prod(), x.nansum(), x.nanmean()),
        *(x.std(), x.var(keepdim=True), *torch.var_mean(x), x.norm(), x.norm(1), x.norm(torch.inf)),
        *(x.quantile(0.3), x.argmax(), (x > 1).any(), (x > 1).all(), (x > 0).count_nonzero()),
    )


@pytest.mark.parametrize(
    "function", [compute_corrected_reductions, pytest.param(compute_other_reductions, marks=pytest.mark.slow)]
)
def test_reductions_over_every_axis_match_pytorch(function):
    bundle = deploy_to_bundle(FunctionModule(function), sample_normal(64, 3, 4), "fp32")
    assert not bundle.manifest.independent_rows
    for x in (sample_normal(row_count, 3, 4, seed=1) for row_count in (1, 6)):
        for actual, expected in zip(run_bundle(bundle, x), function(torch.from_numpy(x)), strict=True):
            np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=1e-6, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "precisions"), [("tensorrt", "fp16,int8"), ("onnxruntime-cpu", "int8")])
def test_normalization_by_batch_statistics_passes_at_reduced_precision(backend, precisions):
    def forward(x, layer):
        return layer((x - x.median()) / (x.amax() - x.amin()))

    model, data = create_seeded(lambda: FunctionModule(forward, nn.Linear(16, 8))), sample_normal(128, 16)
    assert actforge.deploy(model, data[:2], data=data, precision=precisions, backend=backend).passed
