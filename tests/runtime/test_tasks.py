"""Detection and transcription metrics, with PyTorch's outputs as the reference."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import sample_normal

from actforge.runtime.bundle.cases import Batch, ExpectedOutput
from actforge.runtime.bundle.manifest import Budget, OutputSpec
from actforge.runtime.validation.comparator import Comparator
from actforge.runtime.validation.tasks.word_error import compute_edit_distance

INT8_BUDGET = Budget(error=0.1, kl=0.1)
DETECTOR_OUTPUTS = [OutputSpec(name="logits", kind="detections"), OutputSpec(name="boxes", kind="boxes")]


def compare_outputs(specs, actual, reference):
    comparator, expected = Comparator(specs, INT8_BUDGET), [ExpectedOutput(y, y.shape) for y in reference]
    comparator.add(Batch("data", {"x": np.arange(len(reference[0]))}, expected), actual, "")
    return {check.kind: check for check in comparator.compute_checks() if check.output == "logits"}


def create_detections():
    """Return the logits and boxes of 14 images with 100 queries each, of which 10 detect an object."""
    generator, logits = np.random.default_rng(0), np.zeros((14, 100, 5), np.float32)
    logits[..., -1], logits[:, :10, 1] = 5, 7
    centers = generator.permuted(np.tile(np.linspace(0, 1, 100), (14, 2, 1)), axis=2).transpose(0, 2, 1)
    return logits, np.concatenate([centers, np.full_like(centers, 0.02)], 2).astype(np.float32)


def test_missing_detections_fail_despite_low_divergence():
    logits, boxes = create_detections()
    perturbed = logits.copy()
    perturbed[:11, 0, 1], perturbed[:11, 50, 1] = 3.5, 6.5
    checks = compare_outputs(DETECTOR_OUTPUTS, [perturbed, boxes], [logits, boxes])
    assert checks["divergence"].passed
    assert (checks["changed_detections"].passed, checks["matched"].value) == (False, pytest.approx(129 / 140))


def test_marginal_threshold_crossings_are_reported_and_pass():
    logits, boxes = create_detections()
    perturbed = logits.copy()
    logits[:, :3, 1], perturbed[:, :3, 1] = 5.1, 4.95
    checks = compare_outputs(DETECTOR_OUTPUTS, [perturbed, boxes], [logits, boxes])
    assert (checks["changed_detections"].value, checks["average_precision"].value) == (0, pytest.approx(0.7))


def test_duplicate_detection_counts_as_changed():
    logits, boxes = create_detections()
    boxes[:, 50:52], duplicated = boxes[:, :2], logits.copy()
    duplicated[:, 50:52, 1] = 7
    assert not compare_outputs(DETECTOR_OUTPUTS, [duplicated, boxes], [logits, boxes])["changed_detections"].passed


def test_small_box_shift_lowers_map_and_large_shift_fails():
    logits, boxes = create_detections()
    shift_boxes = functools.partial(np.add, boxes)
    assert (
        compare_outputs(DETECTOR_OUTPUTS, [logits, shift_boxes([0.003, 0, 0, 0])], [logits, boxes])[
            "average_precision"
        ].value
        == 0.5
    )
    assert not compare_outputs(DETECTOR_OUTPUTS, [logits, shift_boxes([0.01, 0, 0, 0])], [logits, boxes])[
        "changed_detections"
    ].passed


def test_word_errors_fail_despite_low_divergence():
    frames = np.zeros((4, 400), int)
    frames[:, 10:60:10], frames[:, 11:60:10], frames[:, 15:60:10] = 2, 3, 1
    corrupted = frames.copy()
    corrupted[:2, 10] = 3
    actual, reference = (np.eye(4, dtype=np.float32)[x] * 6 for x in (corrupted, frames))
    checks = compare_outputs([OutputSpec(name="logits", kind="transcript", space=1)], [actual], [reference])
    assert checks["divergence"].passed
    assert (checks["word_error"].value, checks["word_error"].passed) == (0.1, False)


@given(st.text("ab", max_size=6), st.text("abc", max_size=6))
def test_edit_distance_matches_the_recursive_definition(first, second):
    @functools.cache
    def compute_distance(a, b):
        if not a or not b:
            return len(a + b)
        return min(
            compute_distance(a[1:], b) + 1,
            compute_distance(a, b[1:]) + 1,
            compute_distance(a[1:], b[1:]) + (a[0] != b[0]),
        )

    assert compute_edit_distance(first, second) == compute_distance(first, second)


@pytest.mark.parametrize(("shift", "noise", "should_pass"), [(0.1, 0, True), (1, 0, False), (0, 0.1, False)])
def test_uniform_score_shift_is_normalized_by_magnitude_and_noise_by_spread(shift, noise, should_pass):
    scores = 30 + 2 * sample_normal(64, 50)
    comparator = Comparator([OutputSpec(name="logits", kind="classes")], Budget(error=0.01))
    actual = scores + shift * sample_normal(64, 1, seed=1) + noise * sample_normal(64, 50, seed=2)
    comparator.add(Batch("data", {"x": np.arange(64)}, [ExpectedOutput(scores, scores.shape)]), [actual], "")
    assert (not comparator.list_failures(comparator.compute_checks())) == should_pass


def test_near_zero_score_row_is_not_compared_with_other_row_offsets():
    scores = 2 * sample_normal(64, 50) + 30 * (np.arange(64, dtype=np.float32) > 0)[:, None]
    comparator = Comparator([OutputSpec(name="logits", kind="classes")], Budget(error=0.01))
    comparator.add(
        Batch("data", {"x": np.arange(64)}, [ExpectedOutput(scores, scores.shape)]),
        [scores + 0.02 * sample_normal(64, 50, seed=1)],
        "",
    )
    assert not comparator.list_failures(comparator.compute_checks())


@pytest.mark.parametrize(("query", "should_pass"), [(50, True), (0, False)])
def test_only_boxes_of_detecting_queries_are_compared(query, should_pass):
    (logits, boxes), comparator = create_detections(), Comparator(DETECTOR_OUTPUTS, Budget(error=0.01))
    perturbed = boxes.copy()
    perturbed[0, query, :2] += 0.5
    comparator.add(
        Batch("data", {"x": np.arange(14)}, [ExpectedOutput(y, y.shape) for y in (logits, boxes)]),
        [logits, perturbed],
        "",
    )
    assert (not comparator.list_failures(comparator.compute_checks())) == should_pass
