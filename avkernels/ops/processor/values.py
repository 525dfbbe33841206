"""Parse the value of one setting, which has transformers' name and any of its forms."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

MAX_TILE_SIZE = 4096
MAX_TILES = 4096
MAX_PATCH_SIZE = 256


def make_setting_error(name: str, value: Any, reason: str) -> ValueError:
    return ValueError(f"AnyResProcessor does not support {name}={value!r}: {reason}")


def is_count(value: Any, max_count: int) -> bool:
    return (type(value) is int or isinstance(value, numbers.Integral)) and 1 <= int(value) <= max_count


def is_finite(value: Any) -> bool:
    return (type(value) is float or isinstance(value, numbers.Real)) and math.isfinite(value)


def parse_count(settings: Mapping[str, Any], name: str, max_count: int) -> int:
    if not is_count(settings[name], max_count):
        raise make_setting_error(name, settings[name], f"it must be an integer from 1 to {max_count}")
    return int(settings[name])


def parse_edges(settings: Mapping[str, Any], name: str, keys: tuple[str, ...], max_count: int) -> list[int]:
    """Return the values of a size dict that has exactly `keys`."""
    edges = _get_named_sides(settings[name]) if hasattr(settings[name], "get") else {}
    if len(edges) != len(keys) or not all(is_count(edges.get(key), max_count) for key in keys):
        reason = f"it must have only {' and '.join(keys)}, from 1 to {max_count}"
        raise make_setting_error(name, settings[name], reason)
    return [int(edges[key]) for key in keys]


def parse_tile_size(settings: Mapping[str, Any], name: str, *, by_shortest_edge: bool = False) -> int:
    """Return the side of a square."""
    value = settings[name]
    if isinstance(value, list | tuple):
        sides = list(value)
    elif hasattr(value, "get"):
        named_sides = _get_named_sides(value)
        is_shortest_edge = by_shortest_edge and set(named_sides) == {"shortest_edge"}
        sides = (
            [named_sides["shortest_edge"]] * 2
            if is_shortest_edge
            else [named_sides.pop("height", 0), named_sides.pop("width", 0), *named_sides]
        )
    else:
        sides = [value] * 2
    if len(sides) != 2 or sides[0] != sides[1] or not is_count(sides[0], MAX_TILE_SIZE):
        raise make_setting_error(name, value, f"tiles are squares with a side of 1 to {MAX_TILE_SIZE}")
    return int(sides[0])


def parse_channel_values(name: str, value: Any) -> list[float]:
    try:
        values = [float(item) for item in ((value,) if isinstance(value, numbers.Real) else value)]
    except (TypeError, ValueError):
        values = []
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise make_setting_error(name, value, "it must be one finite number or three")
    return values * (3 // len(values))


def _get_named_sides(value: Any) -> dict[str, Any]:
    return {key: side for key, side in dict(value).items() if side is not None}
