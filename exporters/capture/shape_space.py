"""The shapes that a profile allows, and the search for those that violate a rule."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...runtime.shape_rules import Axis, ShapeRule, to_identifier
from ...runtime.shapes import Feed, InputSpec, Shape

Point = dict[Axis, int]
"""A size for each axis of each input."""

_MAX_GRID_POINTS = 1 << 21
"""Covers every height and width up to 1,400. A larger grid is sampled, including each size of each axis."""


@dataclass
class ShapeSpace:
    profile: Sequence[InputSpec]
    rules: list[ShapeRule]
    create_feed: Callable[[dict[str, Shape], int], Feed]
    """Returns samples at the given shapes. The integer selects the sample set."""
    equal_axis_groups: list[set[Axis]] = field(default_factory=list)
    """Groups of axes that the model requires to be equal."""
    unverified_shapes: list[dict[str, Shape]] = field(default_factory=list)
    """Shapes that violate a guard but at which the graph matched PyTorch. Validation checks them again."""

    def __post_init__(self) -> None:
        self.ranges = {(to_identifier(x.name), axis): x.axes[axis] for x in self.profile for axis in range(len(x.min))}
        self.dynamic_axes = [axis for axis, (low, _, high) in self.ranges.items() if low != high]

    def get_opt_point(self) -> Point:
        """Return the opt shapes, with each dynamic size at least 2, since torch.export specializes 0 and 1."""
        return {axis: max(opt, 2) if low != high else opt for axis, (low, opt, high) in self.ranges.items()}

    def to_shapes(self, point: Point) -> dict[str, Shape]:
        return {x.name: tuple(point[to_identifier(x.name), axis] for axis in range(len(x.min))) for x in self.profile}

    def get_axis_group(self, axis: Axis) -> frozenset[Axis]:
        return frozenset(next((axis_group for axis_group in self.equal_axis_groups if axis in axis_group), {axis}))

    def merge_axes(self, a: Axis, b: Axis) -> None:
        self.equal_axis_groups = [
            axis_group for axis_group in self.equal_axis_groups if axis_group.isdisjoint((a, b))
        ] + [{*self.get_axis_group(a), *self.get_axis_group(b)}]

    def format_rules(self) -> list[str]:
        """Return `rules` and `equal_axis_groups` as rule strings."""
        pairs = (
            pair
            for axis_group in sorted(map(sorted, self.equal_axis_groups))
            for pair in itertools.pairwise(axis_group)
        )
        return [rule.text for rule in self.rules] + [f"{a}.shape[{i}] == {b}.shape[{j}]" for (a, i), (b, j) in pairs]

    def contains(self, point: Point) -> bool:
        in_range = all(low <= point[axis] <= high for axis, (low, _, high) in self.ranges.items())
        groups_match = all(len({point[axis] for axis in axis_group}) == 1 for axis_group in self.equal_axis_groups)
        return in_range and groups_match and all(rule.evaluate(point) for rule in self.rules)

    def with_size(self, point: Point, axis: Axis, size: int) -> Point:
        return point | dict.fromkeys(self.get_axis_group(axis), size)

    def minimize_batch(self, point: Point) -> Point:
        """Return `point` with the smallest allowed batch size of at least 2."""
        for axis in (axis for axis in self.dynamic_axes if axis[1] == 0):
            smaller = self.with_size(point, axis, max(2, self.ranges[axis][0]))
            point = smaller if self.contains(smaller) else point
        return point

    def enumerate_points(self, axes: Iterable[Axis], base: Point) -> dict[Axis, np.ndarray]:
        """Return the allowed points, with sizes from 2, that differ from `base` only in `axes` and the axes linked to
        them.
        """
        free_axes = {member for axis in axes if axis in self.dynamic_axes for member in self.get_axis_group(axis)}
        for _ in self.rules:
            linked = [axis for rule in self.rules if free_axes & set(rule.axes) for axis in rule.axes]
            free_axes |= {
                member for axis in linked if axis in self.dynamic_axes for member in self.get_axis_group(axis)
            }
        groups = sorted({self.get_axis_group(axis) for axis in free_axes}, key=sorted)
        lows, highs = (
            [[self.ranges[axis][bound_index] for axis in group] for group in groups] for bound_index in (0, 2)
        )
        spans = [np.arange(max(2, *low), min(high) + 1) for low, high in zip(lows, highs, strict=True)]
        if math.prod(map(len, spans)) <= _MAX_GRID_POINTS:
            columns = [column.ravel() for column in np.meshgrid(*spans)]
        else:
            generator = np.random.default_rng(0)
            columns = [
                generator.permutation(np.resize(generator.permutation(span), _MAX_GRID_POINTS)) for span in spans
            ]
        count = len(columns[0]) if columns else 1
        points = {axis: np.broadcast_to(size, count) for axis, size in base.items()}
        points |= {axis: column for group, column in zip(groups, columns, strict=True) for axis in group}
        return filter_points(points, evaluate_rules(self.rules, points)) if self.rules else points

    def find_violations(self, rule: ShapeRule, base: Point) -> list[Point]:
        """Return up to 3 points that violate `rule`, or none if it always holds."""
        points = self.enumerate_points(rule.axes, self.minimize_batch(base))
        return select_points(filter_points(points, ~rule.evaluate(points)))


def evaluate_rules(rules: Iterable[ShapeRule], points: dict[Axis, np.ndarray]) -> np.ndarray:
    holds = np.ones(len(next(iter(points.values()))), bool)
    for rule in rules:
        holds &= rule.evaluate(points)
    return holds


def filter_points(points: dict[Axis, np.ndarray], mask: np.ndarray) -> dict[Axis, np.ndarray]:
    return {axis: column[mask] for axis, column in points.items()}


def select_points(points: dict[Axis, np.ndarray]) -> list[Point]:
    """Select a small point, the median, and the smallest, which is often a special case."""
    order = np.argsort(math.prod(column.astype(np.float64) for column in points.values()), kind="stable")
    rows = dict.fromkeys(order[[len(order) // 7, len(order) // 2, 0]].tolist() if len(order) else ())
    return [{axis: int(column[row]) for axis, column in points.items()} for row in rows]


def simplify_rules(shape_space: ShapeSpace, guards: Sequence[ShapeRule], base: Point) -> list[str]:
    """Return rules that imply `guards`: a stride and a range per axis if sufficient, else the guards themselves."""
    rules, axes = [], [axis for guard in guards for axis in guard.axes]
    for axis in {min(shape_space.get_axis_group(axis)): None for axis in axes if axis in shape_space.dynamic_axes}:
        points = shape_space.enumerate_points([axis], base)
        allowed, (low, _, high) = np.unique(points[axis][evaluate_rules(guards, points)]), shape_space.ranges[axis]
        name, stride = f"{axis[0]}.shape[{axis[1]}]", int(np.gcd.reduce(np.diff(allowed))) if len(allowed) > 1 else 0
        if not stride or (
            any(len({shape_space.get_axis_group(other) for other in guard.axes}) > 1 for guard in guards)
            and stride == 1
        ):
            return [guard.text for guard in guards]
        rules += [f"{name} % {stride} == {allowed[0] % stride}"] * (stride > 1)
        rules += [f"{name} >= {allowed[0]}"] * int(allowed[0] - stride >= max(low, 2))
        rules += [f"{name} <= {allowed[-1]}"] * int(allowed[-1] + stride <= high)
    points = shape_space.enumerate_points(axes, base)
    is_sufficient = evaluate_rules(guards, points)[evaluate_rules(map(ShapeRule, rules), points)].all()
    return rules if is_sufficient else [guard.text for guard in guards]
