"""The options of `export` and `deploy`, validated before the export starts."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ...graphs.replacement.rules import ReplacementRule, RuleOption, parse_rules
from ...graphs.signature import parse_meaning
from ...runtime.backends import BACKENDS, TENSORRT, Backend, BackendName
from ...runtime.bundle.manifest import Budget, Lowering, Precision
from ...runtime.errors import InputError, create_unknown_name_error
from ...runtime.formats import FP16, RECIPES, Recipe
from ...runtime.keywords import KeywordModel
from ...runtime.shape_rules import ShapeRule
from ...runtime.shapes import Shape, ShapeOption, parse_shapes

MIN_QUANTIZATION_SAMPLES = 16
"""Ten samples for calibration, two for the search and four for validation."""
Names = str | Sequence[str]
"""A list of names, or one comma-separated string."""
Tolerance = float | str | Mapping[str, float]
"""One limit, or a limit for each precision: a mapping, or a string such as `fp16=0.02,int8=0.2`."""


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options`, in the form that type checkers need for `**options`. A test compares the two."""

    precision: Names | None
    backend: BackendName
    lowering: Lowering
    out: str | os.PathLike[str] | None
    replace: bool
    data: Any
    eval_data: Any
    preprocess: str | Callable[..., Any] | None
    label_column: str | None
    text_column: Names | None
    max_samples: PositiveInt | None
    min_shapes: ShapeOption
    opt_shapes: ShapeOption
    max_shapes: ShapeOption
    shape_rule: str | Sequence[str]
    outputs: Names | None
    io: Literal["fp32", "fp16"]
    hidden: int | None
    intermediate: PositiveInt | None
    params: Mapping[str, Any]
    task: str | None
    tokenizer: Any
    generate: bool
    context: int | None
    feedback: Mapping[str, str]
    trust_code: bool
    budget: Tolerance | None
    error_budget: Tolerance | None
    kl_budget: PositiveFloat | None
    metric: str | Callable[..., float] | None
    loop: Callable[[], Any] | None
    loop_budget: PositiveFloat | None
    meaning: Mapping[str, str]
    padding_mask: str | None
    pin: Mapping[str, str]
    replace_activation: RuleOption


class Options(KeywordModel, frozen=True):
    """docs/cli.md describes each field under the name of its command-line flag."""

    precision: Names | None = None
    backend: BackendName = TENSORRT.name
    lowering: Lowering = "subgraph"
    out: str | os.PathLike[str] | None = None
    replace: bool = False
    data: Any = None
    eval_data: Any = None
    preprocess: str | Callable[..., Any] | None = None
    label_column: str | None = None
    text_column: Names | None = None
    max_samples: PositiveInt | None = None
    min_shapes: ShapeOption = None
    opt_shapes: ShapeOption = None
    max_shapes: ShapeOption = None
    shape_rule: str | Sequence[str] = ()
    outputs: Names | None = None
    io: Literal["fp32", "fp16"] = "fp32"
    hidden: int | None = None
    intermediate: PositiveInt | None = None
    params: Mapping[str, Any] = Field(default_factory=dict)
    task: str | None = None
    tokenizer: Any = None
    generate: bool = False
    context: int | None = None
    feedback: Mapping[str, str] = Field(default_factory=dict)
    trust_code: bool = False
    budget: Tolerance | None = None
    error_budget: Tolerance | None = None
    kl_budget: PositiveFloat | None = None
    metric: str | Callable[..., float] | None = None
    loop: Callable[[], Any] | None = None
    loop_budget: PositiveFloat | None = None
    meaning: Mapping[str, str] = Field(default_factory=dict)
    padding_mask: str | None = None
    pin: Mapping[str, str] = Field(default_factory=dict)
    replace_activation: RuleOption = ()

    @property
    def selected_backend(self) -> Backend:
        return BACKENDS[self.backend]

    @property
    def precisions(self) -> list[Precision]:
        names = self.selected_backend.default_float_format.name if self.precision is None else self.precision
        return list(dict.fromkeys(map(_parse_precision, _split_names(names) or [""])))

    @property
    def quantized_recipe(self) -> Recipe | None:
        return next((RECIPES[name] for name in self.precisions if RECIPES[name].is_quantized), None)

    @property
    def pins(self) -> dict[str, Precision]:
        return {pattern: _parse_precision(name) for pattern, name in self.pin.items()}

    @property
    def replacement_rules(self) -> list[ReplacementRule]:
        return parse_rules(self.replace_activation)

    @property
    def shapes(self) -> list[dict[str, Shape]]:
        return [parse_shapes(shapes) for shapes in (self.min_shapes, self.opt_shapes, self.max_shapes)]

    @property
    def rules(self) -> list[ShapeRule]:
        return list(map(ShapeRule, [self.shape_rule] if isinstance(self.shape_rule, str) else self.shape_rule))

    @property
    def output_names(self) -> list[str] | None:
        return None if self.outputs is None else [name.strip() for name in _split_names(self.outputs)]

    @property
    def entry_params(self) -> dict[str, Any]:
        return dict(self.params) | ({} if self.intermediate is None else {"intermediate": self.intermediate})

    @model_validator(mode="after")
    def _check_graph_options(self) -> Self:
        _ = self.shapes, self.rules, self.replacement_rules  # Each can raise.
        for text in self.meaning.values():
            parse_meaning(text)
        self.check_engine_options(lowering=self.lowering == "plugin")
        if (names := self.output_names) is not None and not 0 < len(names) == len(set(names)):
            raise InputError(f"`outputs=` must be a non-empty list of unique names; got {self.outputs!r}.")
        if self.context is not None and not self.generate:
            raise InputError("`context=` goes with `generate=True`.")
        for name in ("feedback", "shape_rule", "meaning", "padding_mask"):
            if self.generate and getattr(self, name):
                raise InputError(f"`{name}=` does not go with `generate=True`, which sets that itself.")
        return self

    @model_validator(mode="after")
    def _check_precision_options(self) -> Self:
        for recipe in map(self.get_recipe, self.precisions):
            if self.io == FP16.name and recipe.float_format is not FP16:
                raise InputError(f"`io='fp16'` does not go with {recipe.title}, whose float values are not FP16.")
            if recipe.is_quantized and self.max_samples and self.max_samples < MIN_QUANTIZATION_SAMPLES:
                raise InputError(f"{recipe.title} needs `max_samples=` of at least {MIN_QUANTIZATION_SAMPLES}.")
        if self.replace_activation and self.max_samples and self.max_samples < MIN_QUANTIZATION_SAMPLES:
            raise InputError(f"`replace_activation=` needs `max_samples=` of at least {MIN_QUANTIZATION_SAMPLES}.")
        if not all(self.get_recipe(name).is_number_format for name in self.pins.values()):
            raise InputError("`pin=` takes a number format, such as fp16 or int8. auto is not one.")
        if self.metric is None and self.error_budget is not None:
            raise InputError("`error_budget=` goes with `metric=`. Without a metric, `budget=` is the allowed error.")
        if self.metric is not None and set(self.precisions) - set(self._parse_per_precision("budget")):
            raise InputError("`metric=` needs `budget=` for each precision: the largest mean value that passes.")
        if self.loop is None and self.loop_budget is not None:
            raise InputError("`loop_budget=` goes with `loop=`.")
        self._parse_error_budgets()
        return self

    def get_recipe(self, precision: Precision) -> Recipe:
        return self.selected_backend.get_recipe(precision)

    def check_engine_options(self, **values: object) -> None:
        """Raise InputError if any of `values` is set and the backend builds no engines."""
        if not self.selected_backend.builds_engines and (names := [name for name, value in values.items() if value]):
            raise InputError(f"`{names[0]}=` applies to TensorRT engines, and the backend {self.backend} builds none.")

    def create_budget(self, precision: Precision, uses_floats: bool = False) -> Budget:
        """A user-specified budget is a relative error, even for class scores, unless `kl_budget` is also set.

        With `uses_floats`, the default is that of the precision's float format.
        """
        metric = None if self.metric is None else getattr(self.metric, "__name__", str(self.metric).rpartition(":")[2])
        error_budgets = self._parse_error_budgets()
        recipe, error = RECIPES[precision], error_budgets.get(precision)
        if uses_floats and error is None:
            recipe = RECIPES[self.get_recipe(precision).float_format.name]
            error = error_budgets.get(recipe.name)
        kl = recipe.max_kl if error is None else None
        # A replacement changes the result by about as much at each precision.
        if self.kl_budget and (self.replace_activation or recipe.max_error == self._get_max_default_error()):
            kl = self.kl_budget
        metric_limit = None if self.metric is None else self._parse_per_precision("budget").get(precision)
        return Budget(error=error or recipe.max_error, kl=kl, metric=metric, metric_limit=metric_limit)

    def _get_max_default_error(self) -> float:
        """Return the largest default error budget among `precisions`."""
        return max(RECIPES[name].max_error for name in self.precisions)

    def _parse_error_budgets(self) -> dict[Precision, float]:
        """A single value tightens any precision's budget, but loosens only that of the lowest precision."""
        option = "budget" if self.metric is None else "error_budget"
        raw_value, limits = getattr(self, option), self._parse_per_precision(option)
        if isinstance(raw_value, Mapping) or "=" in str(raw_value):
            return limits
        return {
            name: x
            for name, x in limits.items()
            if RECIPES[name].max_error == self._get_max_default_error() or x < RECIPES[name].max_error
        }

    def _parse_per_precision(self, option: str) -> dict[Precision, float]:
        raw_value = getattr(self, option)
        if isinstance(raw_value, str) and "=" in raw_value:
            raw_value = {name: value for name, _, value in (item.partition("=") for item in raw_value.split(","))}
        if not isinstance(raw_value, Mapping):
            return {} if raw_value is None else dict.fromkeys(self.precisions, _parse_positive(raw_value, option))
        return {_parse_precision(name): _parse_positive(value, option) for name, value in raw_value.items()}


def _parse_positive(value: Any, option: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise InputError(f"`{option}=` must be a positive number; got {value!r}.")


def _split_names(names: Names) -> list[str]:
    return names.split(",") if isinstance(names, str) else list(names)


def parse_text_columns(raw_value: Names | None) -> list[str]:
    names = [] if raw_value is None else _split_names(raw_value)
    if len(names) > 2:
        raise InputError(f"`text_column=` takes one column, or two for a text pair; got {len(names)}.")
    return names


def get_default_directory(source: str | os.PathLike[str]) -> Path:
    """Return `bundles/<source>`. The name includes a file's parent directories, to avoid collisions."""
    name = os.fspath(source).replace("../", "up/")
    return Path("bundles", re.sub(r"[^\w.-]+", "_", name)[-80:].strip("._"))


def _parse_precision(name: str) -> Precision:
    if name.strip().lower() not in RECIPES:
        raise create_unknown_name_error("precision", name, RECIPES)
    return name.strip().lower()
