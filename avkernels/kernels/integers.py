"""Rounding, for Python and DSL integers alike. Triton's own functions take microseconds when called from Python."""

from typing import Any


def ceil_div(value: Any, divisor: Any) -> Any:
    return (value + divisor - 1) // divisor


def round_up(value: Any, multiple: Any) -> Any:
    return ceil_div(value, multiple) * multiple


def round_up_to_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
