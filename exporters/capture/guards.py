"""Read the conditions on sizes that torch.export assumed while it captured a model."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from ...runtime.errors import InputError
from ...runtime.shape_rules import Axis, ShapeRule, to_identifier
from ...runtime.shapes import InputSpec
from . import source_location

_EQUAL_AXES_PATTERN = re.compile(r"\w+\.shape\[\d+\] == \w+\.shape\[\d+\]")
_SPECIALIZATION_PATTERN = re.compile(r"\w+\.shape\[\d+\] == \d+")
_UNSUPPORTED_SAVED_GUARD = (
    "The program was saved with a condition on its inputs' sizes that actforge cannot evaluate. Export it with static "
    "shapes, or pass the module itself."
)


@dataclass(eq=False)
class Guard:
    rule: ShapeRule
    line: str
    """The source location of the branch in the model's code. Empty for a guard internal to a torch operator."""

    @property
    def equal_axes(self) -> list[Axis]:
        """The two axes, if the guard is only an equality between them."""
        return self.rule.axes if _EQUAL_AXES_PATTERN.fullmatch(self.rule.text) and len(self.rule.axes) == 2 else []

    @property
    def is_specialization(self) -> bool:
        """Whether the guard specializes a size to a constant."""
        return bool(_SPECIALIZATION_PATTERN.fullmatch(self.rule.text))


class GuardReader:
    """Reads guards incrementally, since translating a program adds more."""

    def __init__(self, inputs: Sequence[torch.fx.Node], profile: Sequence[InputSpec]) -> None:
        self._shape_env: Any = inputs[0].meta["val"].fake_mode.shape_env
        self._names, self._read_count = [to_identifier(spec.name) for spec in profile], 0

    def read_new_guards(self) -> list[Guard]:
        shape_env, guards = self._shape_env, dict[str, Guard]()
        recorded = shape_env.guards[self._read_count :] if shape_env else []
        self._read_count += len(recorded)
        for guard in recorded:
            frame, text = guard.sloc.framework_loc, self._format_expression(guard.expr)
            in_user_code = source_location.is_user_code(getattr(frame, "filename", "<"))
            line = source_location.describe_line(frame.filename, frame.lineno) if in_user_code else ""
            try:
                guards.setdefault(text, Guard(ShapeRule(text, integer_only=False), line))
            except InputError as error:
                if in_user_code:
                    raise InputError(
                        f"The model branches on its inputs' sizes with an unsupported condition{line}."
                    ) from error
        return list(guards.values())

    def _format_expression(self, expression: Any) -> str:
        names = {}
        for symbol in expression.free_symbols:
            for source in self._shape_env.var_to_sources.get(symbol, ())[:1]:
                with contextlib.suppress(AttributeError, TypeError):
                    names[str(symbol)] = f"{self._names[source.base.index]}.shape[{source.idx}]"
        return re.sub(
            r"\b[su]\d+\b",
            lambda symbol_match: names.get(symbol_match[0], symbol_match[0]),
            PythonPrinter().doprint(expression),
        )


def read_saved_guards(program: torch.export.ExportedProgram, profile: Sequence[InputSpec]) -> list[Guard]:
    """A saved program stores guards as text and names each input by its path, as in `L['x'].size()[2]`."""

    def format_axis(axis_match: re.Match[str]) -> str:
        name = to_identifier("_".join(re.findall(r"\w+", axis_match[1])))
        return f"{name}.shape[{axis_match[2]}]"

    guards, names = [], {to_identifier(spec.name) for spec in profile}
    for code in getattr(program, "_guards_code", ()):
        text = re.sub(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]", format_axis, code)
        if ".size()" in code:
            try:
                rule = ShapeRule(text, integer_only=False)
            except InputError as error:
                raise InputError(_UNSUPPORTED_SAVED_GUARD) from error
            if not {name for name, _ in rule.axes} <= names:
                raise InputError(_UNSUPPORTED_SAVED_GUARD)
            guards.append(Guard(rule, ""))
    return guards
