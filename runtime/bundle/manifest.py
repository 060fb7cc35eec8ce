"""The schema of `manifest.json`. docs/bundle.md describes it for users."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveInt, computed_field, model_validator

from ..backends import BACKENDS, BackendName
from ..engine.performance import KernelList, MeasuredLatency, SessionProfile
from ..formats import QUANTIZED_DTYPES, RECIPES, Recipe
from ..shapes import InputSpec, Shape, format_shapes, with_float_dtype
from .generation import TOKENS, Generation
from .input_limits import InputLimits
from .preprocessing import PreprocessingConfig
from .replacement import OriginalLatency, Replacement

FORMAT_VERSION = 5


def _validate_precision(name: str) -> str:
    if name not in RECIPES:
        raise ValueError(f"it is not one of {', '.join(RECIPES)}")
    return name


Precision = Annotated[str, AfterValidator(_validate_precision)]
Lowering = Literal["subgraph", "plugin"]
Role = Literal[
    "smallest",
    "usual",
    "largest",
    "data",
    "odd",
    "example",
    "lengths",
    "worst",
    "amplified",
    "every_value",
    "every_code",
    "greedy",
    "first_step",
    "next_step",
]
OutputKind = Literal[
    "values",
    "classes",
    "tokens",
    "segments",
    "embedding",
    "ranking",
    "probabilities",
    "indices",
    "levels",
    "transcript",
    "detections",
    "objects",
    "boxes",
]
RunnerName = Literal["engine", "onnxruntime-cpu", "onnxruntime-cuda", "simulation"]
SHAPE_ROLES: tuple[Role, ...] = ("smallest", "usual", "largest")


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")


class OutputSpec(Record):
    name: str
    kind: OutputKind = "values"
    axis: int = -1
    """The class axis. For index outputs, the axis of the scores that they index."""
    may_be_classes: bool = False
    """Whether the values may be class scores, as those of a replaced head are. If so, both sets of checks apply."""
    mask: str | None = None
    """The input that is 0 at this output's padded positions, which validation skips."""
    ids: str | None = None
    """For tokens: the input whose next token each position predicts."""
    step: float = 0
    """The INT8 scale, if the output itself is quantized."""
    blank: int = 0
    space: int | None = None
    """For a transcript: the CTC blank and the word delimiter class. Without a delimiter, each class is a word."""


class Budget(Record):
    error: float
    """Relative L2 error of each output."""
    about_mean: bool = True
    """False for example inputs, which are too few to estimate an output's mean. The error is then relative to zero."""
    kl: float | None = None
    """Mean KL divergence in nats. If set, it applies to logits instead of `error`."""
    metric: str | None = None
    """The name of the user-defined metric function."""
    metric_limit: float | None = None
    metric_answers: list[float] = []
    """The metric's values for a few fixed errors, which distinguish it from another function of the same name."""


class Case(Record):
    """One batch of inputs, with the reference's outputs for it."""

    role: Role
    file: str
    copies: PositiveInt = 1
    """How many times the stored batch is repeated along axis 0 before it is run."""
    output_shapes: list[Shape]
    """The output shapes for one copy of the batch."""
    counted: bool = True
    """False for samples generated or selected as stress tests. Each is checked, but excluded from means."""

    @property
    def title(self) -> str:
        if self.role == "example":
            return "your example input"
        return f"{self.role} shape" if self.role in SHAPE_ROLES else self.file


class DecisionRecord(Record):
    """A rendered `Decision`. The kinds are strings, so that a later release can add some within one format."""

    module: str
    action: str
    reason: str
    averted: float = 0
    """For a transform: the module's normalized loss without it, or infinity if the module would overflow."""
    modules: list[str] = []
    """The individual names, if `module` lists several."""
    kind: str | None = None
    reason_kind: str | None = None
    values: dict[str, int | float | str | list[str]] = {}


class Layer(Record):
    module: str
    op: str
    macs: int
    precision: Precision
    weight_cost: float = 0
    """The predicted normalized loss of quantizing the layer's weights."""


class Activation(Record):
    name: str
    module: str
    params: dict[str, Any] = {}


class Engine(Record):
    builder: Literal["rtx", "tensorrt"]
    version: str
    gpus: list[str]
    gpu_model: str | None = None
    """The device name of the only GPU model that the engine supports. None if any GPU in `gpus` can run it."""
    plugins: Literal["none", "kernels", "subgraphs"] = "none"
    """How the engine implements the graph's plugin nodes."""

    def describe(self) -> str:
        suffixes = {"none": "", "kernels": ", with plugin kernels", "subgraphs": ", plugins as subgraphs"}
        return f"{self.builder} {self.version}{suffixes[self.plugins]}"


CheckKind = Literal[
    "error",
    "worst_sample",
    "worst_part",
    "worst_group",
    "row_sum",
    "lost_class",
    "divergence",
    "group_divergence",
    "worst_divergence",
    "mismatch",
    "worst_mismatch",
    "agreement",
    "accuracy",
    "perplexity",
    "neighbours",
    "order",
    "iou",
    "matched",
    "average_precision",
    "changed_detections",
    "iou_loss",
    "score_error",
    "missing_detections",
    "word_error",
    "parting",
    "swaps",
    "metric",
    "sweep",
    "worst_ulps",
    "worst_absolute",
]
_QUADRATURE_KINDS: set[CheckKind] = {
    "error",
    "worst_sample",
    "worst_part",
    "worst_group",
    "row_sum",
    "sweep",
    "score_error",
}
TASK_METRICS: tuple[CheckKind, ...] = (
    "perplexity",
    "agreement",
    "accuracy",
    "neighbours",
    "order",
    "iou",
    "matched",
    "average_precision",
    "word_error",
    "parting",
)
"""Task-level metrics, which a verdict reports first."""
_PERCENTAGE_KINDS = {*TASK_METRICS, "changed_detections", "iou_loss"} - {"perplexity", "parting"}
_MAX_LIMIT_RATIO = 1e100
"""Small enough that its square is finite."""


class Check(Record):
    output: str
    kind: CheckKind
    measure: str
    """The human-readable name of `kind`."""
    value: float
    limit: float | None
    """None for a metric that is only reported."""
    baseline: float | None = None
    """PyTorch's value, for an accuracy or a perplexity."""
    where: str = ""
    case: str | None = None
    sample: int | None = None
    """With `case`, the file and row index of a check on a single sample."""

    @property
    def normalized_loss(self) -> float:
        """The fraction of the budget used, on a scale where independent error sources are additive."""
        ratio = min(self.value / self.limit, _MAX_LIMIT_RATIO) if self.limit else 0
        return ratio**2 if self.kind in _QUADRATURE_KINDS else ratio

    @property
    def passed(self) -> bool:
        return self.limit is None or self.value <= self.limit

    def describe(self) -> str:
        where = f" ({self.where})" if self.where else ""
        limit = "" if self.limit is None else f", and the limit is {self.formatted_limit}"
        return f"{self.output}: {self.measure}{' is' * (self.kind != 'parting')} {self.formatted_value}{limit}{where}"

    @property
    def formatted_limit(self) -> str:
        return "" if self.limit is None else f"{self.limit:{'.1%' if self.kind in _PERCENTAGE_KINDS else '.3g'}}"

    @property
    def formatted_value(self) -> str:
        format_spec = (
            ".1%"
            if self.kind in _PERCENTAGE_KINDS
            else ".4g"
            if self.kind in ("perplexity", "parting", "swaps")
            else ".3g"
        )
        return f"{self.value:{format_spec}}" + (
            "" if self.baseline is None else f" (PyTorch: {self.baseline:{format_spec}})"
        )


class Evaluation(Record):
    """A validation run over more samples than the bundle stores."""

    samples: int
    checks: list[Check]
    failures: list[str]


class Verdict(Record):
    status: Literal["passed", "smoke test", "failed"]
    runner: RunnerName
    device: str
    runtime_version: str | None = None
    """The ONNX Runtime version, set only when that is the bundle's backend."""
    driver_version: str | None = None
    """Set only when validation ran on a GPU."""
    engine_sha256: str | None = None
    """Set only when the engine itself ran."""
    samples: int
    checks: list[Check]
    failures: list[str]
    why_simulated: str | None = None
    """Set if a GPU was present but could not run the engine."""

    def describe(self) -> str:
        runner_descriptions = {
            "engine": f"engine ran on {self.device}",
            "onnxruntime-cuda": f"ONNX Runtime on {self.device}; engine not run",
            "simulation": "simulated on CPU; engine not run",
        }
        if self.runtime_version:
            return f"{self.status} (ONNX Runtime {self.runtime_version} ran on {self.device})"
        return f"{self.status} ({runner_descriptions[self.runner]})"

    def format_task_metrics(self) -> str:
        """Format the task-level metrics, such as top-1 agreement, each from the output where it is worst."""
        metrics = []
        for kind in TASK_METRICS:
            if checks := [check for check in self.checks if check.kind == kind]:
                worst = (max if kind in ("perplexity", "word_error") else min)(checks, key=lambda check: check.value)
                metrics.append(f"{worst.measure} {worst.formatted_value}")
        return ", ".join(metrics)

    def find_worst_check(self) -> Check | None:
        """Return the check with the highest ratio of value to limit."""
        limited = (check for check in self.checks if check.limit)
        return max(limited, key=lambda check: check.value / (check.limit or 1), default=None)

    def find_overall_check(self) -> Check | None:
        """Return the error check over all samples, for the output where it is worst."""
        means = (check for check in self.checks if check.kind in ("error", "divergence", "mismatch"))
        return max(means, key=lambda check: check.normalized_loss, default=None)


class Timing(Record):
    name: str
    median_ms: float
    p99_ms: float
    calls: int

    @classmethod
    def from_milliseconds(cls, name: str, milliseconds: np.ndarray) -> Timing:
        median, p99 = np.percentile(milliseconds, [50, 99])
        return cls(name=name, median_ms=median, p99_ms=p99, calls=len(milliseconds))


class Latency(Record):
    device: str
    shapes: str
    timings: list[Timing]
    notes: list[str]


class Histogram(Record):
    low: float
    high: float
    counts: list[int]
    limits: tuple[float, float]
    """The representable range. For FP16, these limits and the bin edges are base-2 logarithms of magnitudes."""


class ModuleTrace(Record):
    module: str
    precision: Precision
    share: float
    """The module's fraction of the squared error at the model's outputs."""
    added: float
    """The largest relative error that one of its operators produces from exact inputs."""
    inherited: float
    total: float
    """The relative errors of its input (`inherited`) and of its output (`total`) in an end-to-end run."""
    peak: float
    limit: float | None
    """Its amax (`peak`) and the representable maximum (`limit`): FP16's, or 127 times its INT8 input scale."""
    clipped: float = 0
    """The fraction of those values that exceed `limit`."""
    fed_by: str = ""
    is_module: bool = True
    """False for an operator outside any module, which cannot be pinned."""
    histogram: Histogram | None = None


class Trace(Record):
    """Error attribution by module, measured on a copy of the graph."""

    case: str
    """The file of the traced samples."""
    samples: int
    cost: float
    """The normalized loss of those samples in simulation."""
    modules: list[ModuleTrace]
    """In order of completion."""
    guessed: list[str] = []
    """Operators without a gradient implementation. The shares of upstream modules are approximate."""
    unexplained: bool = False
    """Whether the graph differs from the reference even with no tensor rounded."""
    diverges: str | None = None
    """If so, the first module that diverges, provided that the PyTorch model was available for comparison."""


class OutputNode(Record):
    """One node of the value that a module returns."""

    kind: Literal["tensor", "constant", "container", "object", "missing"]
    value: str
    """For these kinds: a graph output's name, JSON text, `module:class` for the next two, and a type name."""
    items: list[tuple[str | int, OutputNode]] = []
    attributes: dict[str, OutputNode] = {}
    """For an object, these are its constructor's arguments."""


class CallSpec(Record):
    """How the original module was called. An argument's leaves are named by their paths, as the inputs are."""

    module: str
    method: str
    includes_hooks: bool
    """Whether the graph includes the forward hooks of the root module."""
    constants: dict[str, str]
    unused_generators: list[str] = []
    """The arguments that may be None or a random generator, with the same result."""
    updated_inputs: dict[str, str] = {}
    """For each input that the module modifies in place, the output that has its new value."""
    outputs: dict[str, OutputNode]
    """By the value of `return_dict`."""


class HalfPrecision(Record):
    """The 16-bit arithmetic in the model's own code. The reference is the same code computed in FP32."""

    formats: list[Precision]
    error: float | None = None
    """The relative error of the model as written against the reference. None if the two were not compared."""


class ExportRecord(Record):
    """What the graph and its samples are."""

    tool: Literal["actforge"] = "actforge"
    format_version: int = FORMAT_VERSION
    source: str
    params: dict[str, Any] = {}
    weights: str | None = None
    """A hash that identifies the checkpoint. A catalog entry and a published timm model have none."""
    commit: str | None = None
    """The commit of a Hub repository."""
    precision: Precision
    backend: BackendName = "tensorrt"
    lowering: Lowering = "subgraph"
    versions: dict[str, str]
    inputs: list[InputSpec]
    shape_rules: list[str] = []
    """Conditions that the inputs' shapes must meet, besides their ranges."""
    input_limits: InputLimits = InputLimits()
    outputs: list[OutputSpec]
    padding_mask: str | None = None
    """The input that is 0 where a sequence is padded."""
    feedback: dict[str, str] = {}
    """The input that each of these outputs becomes in the next step. A cache's outputs are listed only here."""
    generation: Generation | None = None
    call: CallSpec | None = None
    preprocessing: PreprocessingConfig | None = None
    postprocess: list[str] = []
    """The original model's output names, if a second graph computes them from `outputs` on the CPU."""
    labels: list[str] = []
    """The class names."""
    independent_rows: bool = False
    """Whether it was verified that no row of a batch affects another row's outputs."""
    budget: Budget
    samples: Literal["held out", "generated", "example"]
    """The source of the cases: real data not used for calibration, a catalog entry's generator, or example inputs."""
    calibration_samples: int = 0
    verdict_samples: int
    cases: list[Case]
    half_precision: HalfPrecision | None = None
    activations: list[Activation] = []
    replacement: Replacement | None = None
    layers: list[Layer] = []
    decisions: list[DecisionRecord] = []
    shortfall: str | None = None
    """Why the graph does not reach `precision`. If set, validation fails."""
    shortfall_kind: str | None = None
    files: dict[str, str] = {}
    """SHA-256 of each file, by its path inside the bundle."""
    choice: str | None = None
    """One sentence on the precision that `auto` selected, and why."""
    choice_kind: str | None = None
    evaluation: Evaluation | None = None
    """The run over all of `--eval-data` when the bundle was created. Every later verdict includes its failures."""
    later_evaluation: Evaluation | None = None
    """The same for `validate --eval-data`."""
    loop_evaluation: Evaluation | None = None
    """The same for the final result of `loop=`."""


class AnalysisRecord(Record):
    """What was derived from the graph. It is invalid once the graph changes."""

    plan: KernelList | None = None
    session_profile: SessionProfile | None = None
    trace: Trace | None = None


class ExecutionRecord(Record):
    """The engine, and what was measured by running the bundle. It is invalid once the graph or the engine changes."""

    engine: Engine | None = None
    verdict: Verdict | None = None
    measured: MeasuredLatency | None = None
    original_latency: OriginalLatency | None = None
    latency: Latency | None = None
    fingerprint: str | None = None
    """A hash of all the inputs from which a matrix run created this bundle."""


class Manifest(ExecutionRecord, AnalysisRecord, ExportRecord):
    """The three records as one flat, immutable JSON object. `Bundle.update_manifest` replaces a bundle's."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        BACKENDS[self.backend].get_recipe(self.precision)
        self.input_limits.check_consistency(self.inputs)
        if self.generation and self.cases and self.cases[0].output_shapes:
            self.generation.check_consistency(self.inputs, self.feedback, self.cases[0].output_shapes[0][-1])
        inputs = {spec.name for spec in self.inputs}
        references = [self.padding_mask, *self.feedback.values(), *(spec.mask for spec in self.outputs)]
        case_inputs = {spec.name for spec in self.case_inputs}
        if unknown_names := set(filter(None, references)) - inputs - case_inputs:
            raise ValueError(f"it refers to the input {min(unknown_names)!r}, which it does not list")
        return self

    def with_fields(self, **fields: Any) -> Self:
        assert fields.keys() <= Manifest.model_fields.keys(), fields.keys()
        return self.model_copy(update=fields)

    def clear_records(self, *records: type[Record]) -> Self:
        return self.with_fields(**{name: None for record in records for name in record.model_fields})

    @property
    def recipe(self) -> Recipe:
        return BACKENDS[self.backend].recipes[self.precision]

    @property
    def uses_engine(self) -> bool:
        return BACKENDS[self.backend].builds_engines

    @property
    def sample_inputs(self) -> list[InputSpec]:
        """The inputs as the original model takes them."""
        return with_float_dtype(self.case_inputs, "float32")

    @property
    def case_inputs(self) -> list[InputSpec]:
        """The inputs that a stored sample has."""
        return self.generation.sample_inputs if self.generation else self.inputs

    @property
    def profiles(self) -> list[list[InputSpec]]:
        """The engine's optimization profiles. Latency is reported for the last one.

        Single-token decoding needs different kernels than prefill, so it has a separate profile.
        """
        if self.generation is None:
            return [self.inputs]
        decode_profile = [
            InputSpec.from_axes(x.name, x.dtype, [x.axes[0], 1]) if x.name == TOKENS else x for x in self.inputs
        ]
        return [self.inputs, decode_profile]

    def describe_shapes(self, shapes: Mapping[str, Shape]) -> str:
        """Format `shapes`, omitting the per-layer cache inputs."""
        if self.generation is None:
            return format_shapes(shapes)
        return f"{format_shapes({TOKENS: shapes[TOKENS]})} with a cache of {self.generation.context} tokens"

    @property
    def is_approximate(self) -> bool:
        """Whether the graph may differ from the model by more than FP32 rounding."""
        return self.recipe.is_reduced_precision or self.replacement is not None

    @property
    def low_precision_fraction(self) -> float | None:
        """The fraction of MACs that run at `lowest_precision`."""
        return compute_mac_fraction(self.layers, self.lowest_precision)

    @computed_field
    @property
    def actual_precision(self) -> str:
        """The number format that the requested `precision` resolved to. For `auto`, it is the lowest one selected."""
        if self.recipe.is_number_format:
            return self.precision
        quantized_precisions = (layer.precision for layer in self.layers if layer.precision in QUANTIZED_DTYPES)
        return next(quantized_precisions, self.recipe.float_format.name)

    @property
    def lowest_precision(self) -> Precision:
        """`actual_precision` if it is quantized, and otherwise the recipe's lowest precision."""
        is_quantized = self.actual_precision in QUANTIZED_DTYPES
        return self.actual_precision if is_quantized else self.recipe.lowest_precision_format.name

    @property
    def failures(self) -> list[str]:
        return self.verdict.failures if self.verdict else [self.shortfall] if self.shortfall else []


def compute_mac_fraction(layers: list[Layer], precision: Precision) -> float | None:
    """Return the fraction of the weighted layers' MACs that run at `precision`."""
    total = sum(layer.macs for layer in layers)
    return sum(layer.macs for layer in layers if layer.precision == precision) / total if total else None
