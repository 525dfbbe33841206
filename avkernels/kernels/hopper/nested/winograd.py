"""F(6,3) and F(4,3) at 0, pairs of opposite points and infinity, on Python or DSL numbers, and the range they need.

A channel's activations are divided by (|scale| + |shift|) / headroom. If a norm's statistic covers N values, the
normalised ones have length at most sqrt(N). So with L the bound for all channels of a voxel, whatever x holds, no
scaled activation exceeds headroom L, and a voxel's length is at most headroom L sqrt(2). Cauchy-Schwarz bounds the sums
M by that length and a filter's, which gives each output channel its scale.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

ROWS = 6  # outputs of a transform along one axis
TILE_SIZE = 4  # outputs of a transform along both axes, which at this size has the same error
_ROOTS = {ROWS: (1.0, 2.0, 0.5), TILE_SIZE: (2 / 3, 1.5)}
_MAX_HEADROOM = 4.0  # gives V and M about the same typical size
_MAX_ACTIVATION = 1024.0  # the input transforms amplify by up to 59
_MAX_SUM = 60000.0  # below fp16's maximum by more than rounding can add
# Two frames in an operand, and the lengths of the three filter rows that contribute to an output.
_TIME_GAIN = 2 * (1 + math.sqrt(3))


def _expand_polynomial(roots: Sequence[float]) -> list[float]:
    """Return the coefficients, lowest first, of the product of (s - root**2)."""
    coefficients = [1.0]
    for root in roots:
        coefficients = [a - root * root * b for a, b in zip([0.0, *coefficients], [*coefficients, 0.0], strict=True)]
    return coefficients


class _Coefficients(NamedTuple):
    """Each point's filters are divided by its gain: the most that its input and filter transforms can amplify."""

    ends: list[float]
    end_gain: float
    pairs: list[tuple[float, list[float], float]]  # a root, the polynomial of the other roots, and the gain


@functools.cache
def _compute_coefficients(size: int) -> _Coefficients:
    ends, pairs = _expand_polynomial(_ROOTS[size]), []
    for root in _ROOTS[size]:
        others = _expand_polynomial([other for other in _ROOTS[size] if other != root])
        pairs.append((root, others, sum(map(abs, others)) * (1 + root) * math.hypot(1, root, root * root)))
    return _Coefficients(ends, sum(map(abs, ends)), pairs)


def _sum_products(coefficients: Sequence[float], values: Sequence[Any]) -> Any:
    """Starts from the last term, whose coefficient is often 1."""
    *terms, (coefficient, total) = zip(coefficients, values, strict=True)
    total = total if coefficient == 1 else total * coefficient
    for coefficient, value in terms:
        total = total + value * coefficient
    return total


def transform_inputs(rows: Sequence[Any]) -> list[Any]:
    ends, _, pairs = _compute_coefficients(len(rows) - 2)
    points = [_sum_products(ends, rows[0::2])]
    for root, others, _ in pairs:
        even, odd = _sum_products(others, rows[2::2]), _sum_products(others, rows[1:-1:2])
        points += [even + odd * root, even - odd * root]
    return [*points, _sum_products(ends, rows[1::2])]


def transform_filter(taps: Sequence[Any], size: int = ROWS) -> list[Any]:
    _, end_gain, pairs = _compute_coefficients(size)
    points = [taps[0] * (1 / end_gain)]
    for root, _, gain in pairs:
        even = _sum_products([1 / gain, root * root / gain], taps[0::2])
        points += [even + taps[1] * (root / gain), even - taps[1] * (root / gain)]
    return [*points, taps[2] * (1 / end_gain)]


def transform_outputs(points: Sequence[Any]) -> list[Any]:
    ends, end_gain, pairs = _compute_coefficients(len(points) - 2)
    weights = [
        (root, gain / (2 * root * root * sum(value * root ** (2 * power) for power, value in enumerate(others))))
        for root, others, gain in pairs
    ]
    opposites = list(zip(points[1:-1:2], points[2::2], strict=True))
    by_parity = [plus + minus for plus, minus in opposites], [plus - minus for plus, minus in opposites]
    rows = [
        _sum_products([weight * root**row for root, weight in weights], by_parity[row % 2])
        for row in range(len(points) - 2)
    ]
    return [rows[0] + points[0] * (end_gain / ends[0]), *rows[1:-1], rows[-1] + points[-1] * end_gain]


def transform_both_axes(transform: Callable[[Any], list[Any]], values: Sequence[Any]) -> list[Any]:
    """Of a row-major square of a tile's inputs or points."""
    rows = map(transform, itertools.batched(values, TILE_SIZE + 2))
    return [value for row in zip(*map(transform, zip(*rows, strict=True)), strict=True) for value in row]


def get_headroom(max_length: float) -> float:
    return min(_MAX_HEADROOM, _MAX_ACTIVATION / max_length)


def get_output_scale_factor(max_length: float) -> float:
    """Return an output channel's scale over the L2 norm of its weights, each times its input's divisor."""
    return get_headroom(max_length) * max_length * math.sqrt(2) * _TIME_GAIN * math.sqrt(3) / _MAX_SUM
