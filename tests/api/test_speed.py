"""The compiler's kernel plan in a bundle, how `auto` selects precisions from it, and the graph I/O options."""

import html
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from support import (
    FunctionModule,
    compute_mac_fraction,
    compute_relative_error,
    create_seeded,
    deploy_expecting_failure,
    deploy_to_bundle,
    get_op_types,
    inject_fault,
    run_bundle,
    run_cli,
    sample_normal,
)
from torch import nn

import actforge
from actforge.api.analysis import speed
from actforge.api.backends.tensorrt import TensorRtDriver
from actforge.api.pipeline.stages import conversion
from actforge.exporters.sources.base import ModuleSource
from actforge.graphs import edit
from actforge.graphs.precision.quantize import latency, scale_lowering
from actforge.runtime.decisions import ConversionFailure
from actforge.runtime.engine import kernel_log
from actforge.runtime.report.speed import explain_slowdown, summarize_speed

LARGE_BATCH_OPTIONS = {
    "opt_shapes": "input:4096x512",
    "max_shapes": "input:4096x512",
    "max_samples": 256,
    "gpu": "rtx3060",
}
"""The RTX 3060 is compute-bound on `create_ffn`, so INT8 is faster with either accumulation type."""


def create_ffn():
    return create_seeded(lambda: nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)))


def create_depthwise_cnn():
    return create_seeded(
        lambda: nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ReLU(), nn.Conv2d(32, 32, 1))
    )


@pytest.fixture(scope="module")
def ffn_bundles(tmp_path_factory):
    options = {"data": sample_normal(256, 512), "precision": "fp16,int8,auto", "out": tmp_path_factory.mktemp("wide")}
    return {
        bundle.path.name: bundle
        for bundle in actforge.deploy(create_ffn(), torch.zeros(2, 512) + 1, **options, **LARGE_BATCH_OPTIONS).bundles
    }


def test_plan_has_each_kernels_types_bytes_and_module(ffn_bundles):
    plan = ffn_bundles["fp16"].manifest.plan
    first, second = (kernel for kernel in plan.kernels if kernel.kind == "product")
    assert (first.modules[:2], first.computes_in, first.writes, second.module) == (
        ["0", "1"],
        "fp16",
        ["fp16[4096,1024]"],
        "2",
    )
    assert first.megabytes == pytest.approx(2 * (4096 * 512 + 512 * 1024 + 4096 * 1024) / 1e6, rel=0.01)
    assert first.microseconds == pytest.approx(2 + 4096 * 512 * 1024 / 12.74e6, rel=0.01)
    assert first.min_microseconds == pytest.approx(2 + 4096 * 512 * 1024 / 25.47e6, rel=0.01)
    assert (plan.gpu, plan.activations, plan.fused_activations, plan.holds_for_engine) == ("sm86", 1, 1, True)


def test_quantized_plan_is_compared_with_the_fp16_baseline(ffn_bundles):
    plan = ffn_bundles["int8"].manifest.plan
    assert plan.fp16_microseconds == ffn_bundles["fp16"].manifest.plan.microseconds > plan.microseconds
    assert [kernel.computes_in for kernel in plan.kernels if kernel.kind == "product"] == ["int8", "int8"]
    report_html, explain_output = (
        (ffn_bundles["int8"].path / "report.html").read_text(),
        run_cli("explain", ffn_bundles["int8"].path).out,
    )
    assert all("an estimate, not a timing" in text for text in (report_html, explain_output))
    assert all("actforge's own roofline model" in html.unescape(text) for text in (report_html, explain_output))
    assert "of the estimated time goes to 0, in INT8" in explain_output


def test_geforce_estimates_are_shown_as_a_range(ffn_bundles):
    bundle, fp16_plan = ffn_bundles["int8"], ffn_bundles["fp16"].manifest.plan
    plan = bundle.manifest.plan
    assert plan.fp16_min_microseconds == sum(kernel.min_microseconds for kernel in fp16_plan.kernels)
    low, high = plan.fp16_min_microseconds / plan.microseconds, plan.fp16_microseconds / plan.microseconds
    assert high > 1.5 * low
    for text in (run_cli("validate", bundle.path).out, (bundle.path / "report.html").read_text()):
        assert f"estimated {low:.2f} to {high:.2f} times FP16" in text
    duration_range = f"{plan.fp16_min_microseconds:.3g} µs to {plan.fp16_microseconds:.3g} µs"
    assert f"against {duration_range} for FP16" in run_cli("explain", bundle.path).out
    kernel = max(fp16_plan.kernels, key=lambda item: item.microseconds)
    fp16_report = (ffn_bundles["fp16"].path / "report.html").read_text()
    assert f"{kernel.min_microseconds:.1f} to {kernel.microseconds:.1f}" in fp16_report


def test_build_estimates_again_for_another_model_of_the_same_architecture(ffn_bundles):
    path = shutil.copytree(ffn_bundles["fp16"].path, "copy")
    manifest = actforge.build(path, gpu="A10").bundle.manifest
    assert (manifest.engine.gpus, manifest.plan.gpu_model, manifest.plan.has_range) == (["sm86"], "A10", False)
    assert manifest.plan.microseconds < ffn_bundles["fp16"].manifest.plan.microseconds
    assert " to " not in summarize_speed(manifest)


@pytest.mark.parametrize(
    ("fp16_min_microseconds", "rejection_kind", "summary"),
    [
        (11, None, "estimated 1.10 to 2.00 times FP16"),
        (9, "not_estimated_faster", "estimated 0.90 to 2.00 times FP16 (may be slower)"),
    ],
)
def test_auto_requires_a_speedup_at_both_ends_of_the_range(
    ffn_bundles, monkeypatch, fp16_min_microseconds, rejection_kind, summary
):
    plan = ffn_bundles["int8"].manifest.plan
    plan = plan.model_copy(
        update={
            "kernels": [plan.kernels[0].model_copy(update={"microseconds": 10, "min_microseconds": 10})],
            "fp16_microseconds": 20,
            "fp16_min_microseconds": fp16_min_microseconds,
        }
    )
    monkeypatch.setattr(speed, "compare_plans", lambda *arguments: plan)
    rejection = speed.check_estimated_speedup(ffn_bundles["int8"], None, None)
    manifest = ffn_bundles["int8"].manifest.with_fields(plan=plan, measured=None)
    assert (rejection and rejection.kind, summarize_speed(manifest)) == (rejection_kind, summary)
    assert ("if the GPU accumulates in FP16" in (explain_slowdown(manifest) or "")) == bool(rejection)


def test_auto_selects_int8_where_it_is_faster(ffn_bundles):
    bundle = ffn_bundles["auto"]
    assert bundle.passed
    stored = json.loads((bundle.path / "manifest.json").read_text())
    assert (stored["precision"], stored["actual_precision"]) == ("auto", "int8")
    assert (bundle.manifest.choice_kind, compute_mac_fraction(bundle, "int8")) == ("mixed", 1)
    assert bundle.manifest.plan.microseconds <= ffn_bundles["int8"].manifest.plan.microseconds


def test_auto_keeps_fp16_where_int8_is_slower_and_int8_reports_the_reason():
    images = sample_normal(32, 32, 16, 16)
    int8, auto = actforge.deploy(
        create_depthwise_cnn(), torch.from_numpy(images[:2]), data=images, precision="int8,auto", out="out"
    ).bundles
    assert (compute_mac_fraction(int8, "int8"), compute_mac_fraction(auto, "fp16"), auto.passed) == (1, 1, True)
    assert auto.manifest.choice_kind == "no_faster_layer"
    assert "INT8 is estimated to be slower than FP16: its GEMMs" in run_cli("validate", "out/int8").out


@pytest.mark.slow
def test_auto_skips_quantization_that_exceeds_a_tight_budget():
    bundle = deploy_to_bundle(create_ffn(), sample_normal(256, 512), "auto", budget=0.003, **LARGE_BATCH_OPTIONS)
    assert (bundle.passed, compute_mac_fraction(bundle, "fp16")) == (True, 1)
    assert bundle.manifest.choice_kind == "no_faster_selection"


@pytest.fixture
def _overestimated_int8_speed(monkeypatch):
    monkeypatch.setattr(
        latency.TensorRtLatencyModel,
        "_estimate_gemm",
        lambda self, candidate, layers, quantizer_config: 1 if quantizer_config else 100,
    )


@pytest.mark.parametrize("entry_point", [pytest.param(actforge.export, marks=pytest.mark.slow), actforge.deploy])
@pytest.mark.usefixtures("_overestimated_int8_speed")
def test_compiler_plan_overrides_a_wrong_latency_estimate(entry_point):
    images = sample_normal(32, 32, 16, 16)
    bundle = entry_point(create_depthwise_cnn(), torch.from_numpy(images[:2]), data=images, precision="auto").bundle
    assert bundle.manifest.choice_kind == "not_estimated_faster"
    assert (bundle.manifest.precision, bundle.manifest.actual_precision) == ("auto", "fp16")
    assert "QuantizeLinear" not in get_op_types(actforge.Bundle.open(bundle.path))
    assert actforge.validate(bundle.path, require="simulation").passed


@pytest.mark.slow
def test_auto_falls_back_to_fp16_if_mixed_precision_fails_validation(monkeypatch):
    def double_scales(graph):
        for node in graph:
            if node.op_type == "QuantizeLinear":
                edit.set_constant(node, 1, 2 * edit.get_const_array(node.inputs[1]))

    build_then_validate = TensorRtDriver._build_then_validate
    monkeypatch.setattr(
        TensorRtDriver,
        "_build_then_validate",
        lambda self, bundle, *rest: (inject_fault(bundle, double_scales), build_then_validate(self, bundle, *rest)),
    )
    bundle, x = (
        deploy_to_bundle(create_ffn(), sample_normal(256, 512), "auto", **LARGE_BATCH_OPTIONS),
        sample_normal(4, 512, seed=1),
    )
    assert (bundle.passed, bundle.manifest.choice_kind) == (True, "validation_failed")
    assert compute_relative_error(run_bundle(bundle, x), create_ffn()(torch.from_numpy(x)).detach()) < 0.002


@pytest.mark.usefixtures("_overestimated_int8_speed")
def test_late_fallback_keeps_the_failure_of_the_fp16_baseline(monkeypatch):
    convert_to_floats = conversion._convert_to_floats

    def convert_with_failure(references, request, calibrator):
        """Emulate an error on a search sample that the bundle does not store."""
        result = convert_to_floats(references, request, calibrator)
        result.failure = ConversionFailure("budget_exceeded", 1)
        return result

    monkeypatch.setattr(conversion, "_convert_to_floats", convert_with_failure)
    manifest = deploy_expecting_failure(create_depthwise_cnn(), sample_normal(32, 32, 16, 16), "auto").manifest
    assert (manifest.choice_kind, manifest.actual_precision) == ("not_estimated_faster", "fp16")
    assert all(check.passed for check in manifest.verdict.checks)
    assert manifest.shortfall_kind == "budget_exceeded"


@pytest.mark.slow
@pytest.mark.usefixtures("_overestimated_int8_speed")
def test_late_fallback_with_replaced_activations_has_the_input_limits_of_its_fp16_budget():
    module, images = create_depthwise_cnn(), sample_normal(64, 32, 8, 8)
    module[1] = nn.SiLU()
    module[0].weight.data *= 0.7
    auto, fp16 = actforge.deploy(
        module, images[:2], data=images, precision="auto,fp16", replace_activation="silu=hardswish"
    ).bundles
    assert auto.manifest.choice_kind == "not_estimated_faster"
    actual, expected = (bundle.manifest.input_limits.value_ranges["input"] for bundle in (auto, fp16))
    assert (actual.max_excess, actual.max_deviation) == (expected.max_excess, expected.max_deviation)
    with actforge.load(auto) as model, pytest.raises(actforge.InputError, match="range"):
        model(2 * images[:8])


def test_standard_tensorrt_graph_keeps_per_channel_scales_until_rtx_builds_it():
    result = actforge.export("ffn_relu", hidden=32, precision="int8", builder="tensorrt", max_samples=64)
    assert len(scale_lowering.find_unsafe_gemms(result.bundle.load_model())) == 2
    assert not scale_lowering.find_unsafe_gemms(actforge.build(result).bundle.load_model())
    assert actforge.validate(result).passed


def test_deploy_succeeds_when_the_builder_lists_no_kernels(monkeypatch):
    monkeypatch.setattr(kernel_log, "_parse_kernels", lambda lines: [])
    process = run_cli("deploy", "swiglu", "--hidden", 32, "--precision", "int8", "--max-samples", 64, "--out", "out")
    assert (process.code, "the builder listed no kernels" in process.out) == (0, True)
    assert "There is no estimate" in json.loads(run_cli("explain", "out", "--json").out)[0]["speed"][0]


@pytest.mark.parametrize("precision", [pytest.param("fp16", marks=pytest.mark.slow), "int8"])
def test_fp16_inputs_and_outputs(precision):
    module = create_seeded(lambda: nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)))
    bundle, x = (
        deploy_to_bundle(module, sample_normal(64, 16), precision, io="fp16", eval_data=sample_normal(300, 16, seed=2)),
        sample_normal(4, 16, seed=1),
    )
    y = run_bundle(bundle, x.astype(np.float16))
    assert "Cast" not in get_op_types(bundle)
    assert y.dtype == np.float16
    assert compute_relative_error(y, module(torch.from_numpy(x)).detach()) < bundle.manifest.budget.error / 2
    assert actforge.validate(bundle.path, eval_data=sample_normal(32, 16, seed=3)).passed


@pytest.mark.parametrize(
    ("function", "scale"),
    [(lambda x: 1e5 * x, 1), pytest.param(lambda x: (x - 3000).sin(), 3000, marks=pytest.mark.slow)],
)
def test_values_that_fp16_io_cannot_represent_fail(function, scale):
    with pytest.raises(actforge.DeployError):
        deploy_to_bundle(FunctionModule(function), scale + sample_normal(64, 16), io="fp16")


def test_outputs_are_selected_in_order_from_each_source_type():
    module = create_seeded(
        lambda: FunctionModule(lambda x, a, b: (a(x), b(x).relu(), x.sin()), nn.Linear(8, 4), nn.Linear(8, 2))
    )
    x = torch.randn(2, 8)
    torch.export.save(torch.export.export(module, (x,)), "model.pt2")
    full_model_path = actforge.export(module, x, precision="fp32").bundle.path / "model.onnx"
    for source in [(module, x), ("model.pt2",), (full_model_path,)]:
        bundle = actforge.deploy(*source, precision="fp32", outputs="output_2,output_0", out="out", replace=True).bundle
        assert sorted(get_op_types(bundle)) == ["Gemm", "Sin"]
        np.testing.assert_allclose(run_bundle(bundle, x.numpy())[0], x.sin(), atol=1e-6)
    assert actforge.validate(bundle.path, source=full_model_path, eval_data=sample_normal(8, 8)).passed
    with pytest.raises(actforge.InputError, match="Unknown output 'logits'"):
        actforge.export(module, x, outputs=["logits"])


def test_transformers_model_with_a_head_drops_its_hidden_states():

    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, use_cache=False)
    ids = torch.ones(2, 3, dtype=torch.long)

    def get_output_names(model_class, output_names=None):
        source = ModuleSource("t5", model_class(config), {"input_ids": ids, "decoder_input_ids": ids})
        source.select_outputs(output_names)
        return source.example_output_shapes and source.adapter.output_names

    assert get_output_names(transformers.T5ForConditionalGeneration) == ["logits"]
    assert get_output_names(transformers.T5ForConditionalGeneration, ["encoder_last_hidden_state"]) == [
        "encoder_last_hidden_state"
    ]
    assert get_output_names(transformers.T5Model) == ["last_hidden_state", "encoder_last_hidden_state"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"io": "int8"}, "Unknown `io=` value"),
        ({"io": "fp16", "precision": "bf16"}, "does not go with BF16"),
        ({"outputs": "a,a"}, "unique names"),
        ({"pin": {"*": "auto"}}, "auto is not one"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(actforge.InputError, match=message):
        actforge.export("relu", **options)
