import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs import Program, deploy_and_classify
from support import compute_relative_error, simulate_graph

import actforge
from actforge.api.pipeline.stages import capture
from actforge.exporters.calibration.calibrator import TorchCalibrator
from actforge.exporters.sources.base import ModuleSource
from actforge.graphs.plugins import lower_to_plugins
from actforge.graphs.precision.autocast.conversion import FloatConverter
from actforge.graphs.precision.transforms.rotation import rotate_streams
from actforge.graphs.signature import infer_output_specs
from actforge.runtime.bundle.manifest import Budget
from actforge.runtime.formats import RECIPES

SEEDS = st.integers(0, 10**6)


@settings(max_examples=12)
@given(SEEDS)
def test_exact_rewrites_preserve_the_fp32_result(seed):
    program = Program.create_base(seed)
    (x,) = program.generate_inputs(16, 0)
    source = ModuleSource("program", program.model, x[:2])
    model = capture.capture_fp32_graph(source, source.create_profile([None] * 3))[0]
    feeds = [lambda: {"input": x}]
    calibrator = TorchCalibrator(feeds, feeds, feeds, list, infer_output_specs(model, {}), Budget(error=0.1), None)
    conversion = FloatConverter(model, RECIPES["fp16"], calibrator, {})
    rotate_streams(conversion.model, calibrator, conversion.stats.ranges, conversion.fp32_reasons)
    lower_to_plugins(conversion.model)
    fp32_output = program.model(torch.from_numpy(x)).numpy()
    fp64_output = program.model.double()(torch.from_numpy(x).double()).numpy()
    if fp64_output.any():  # For ill-conditioned programs, the tolerance scales with PyTorch's FP32 error.
        assert compute_relative_error(
            simulate_graph(conversion.model, input=x), fp64_output
        ) < 1e-5 + 20 * compute_relative_error(fp32_output, fp64_output)


@pytest.mark.slow
def test_deploys_are_accurate_on_unseen_inputs_and_rarely_rejected():
    results = [deploy_and_classify(Program.from_seed(seed), str(seed)) for seed in range(40)]
    assert all(list(item) == ["fp32", "fp16", "int8"] for item in results)
    not_passed = [outcome for item in results for outcome in item.values() if outcome != "passed"]
    assert all(outcome.startswith("refused: ") for outcome in not_passed), not_passed
    ordinary = [x for seed, item in enumerate(results) if Program.from_seed(seed).is_ordinary for x in item.values()]
    assert ordinary.count("passed") >= 0.8 * len(ordinary), not_passed


@pytest.mark.slow
def test_swapped_experts_are_matched_in_a_padded_output_of_rank_4():
    assert deploy_and_classify(Program.from_seed(5052), "out")["fp32"] == "passed"


@pytest.mark.slow
def test_an_offset_does_not_hide_the_error_on_three_distinct_samples():
    assert not deploy_and_classify(Program.from_seed(10081), "out")["fp16"].startswith("WRONG")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [10392, 10662], ids=["saturated softmax at INT8", "sign on three distinct samples"])
def test_rare_gross_error_does_not_pass(seed):
    outcomes = deploy_and_classify(Program.from_seed(seed), "out", builds=False)
    assert outcomes["fp32"] == "passed"
    assert all(outcomes[precision].startswith("refused") for precision in ("fp16", "int8")), outcomes


@pytest.mark.parametrize("seed", [10291, pytest.param(10689, marks=pytest.mark.slow)])
def test_layers_before_a_router_stay_fp32_if_expert_swaps_exceed_the_budget(seed):
    program = Program.from_seed(seed)
    bundle = program.deploy("fp16", "out", "tensorrt", builds=False).bundle
    assert bundle.passed and program.measure_unseen_error(bundle) < 1
    assert bundle.manifest.layers[0].precision == "fp32"


@pytest.mark.slow
def test_auto_does_not_pass_a_float_fallback_that_failed_its_simulation():
    with pytest.raises(actforge.DeployError) as error:
        Program.from_seed(10392).deploy("auto", "out", "tensorrt", builds=False)
    assert error.value.result.bundle.manifest.shortfall_kind == "budget_exceeded"


@pytest.mark.slow
def test_rare_error_at_the_scale_of_the_example_is_found_when_the_data_is_smaller():
    program = Program.from_seed(21358)
    assert program.bad_data == "too small"
    with pytest.raises(actforge.DeployError) as error:
        program.deploy("fp16", "out", "tensorrt", builds=False)
    assert error.value.result.bundle.manifest.shortfall_kind == "budget_exceeded"
