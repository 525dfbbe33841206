"""What `accelerate` replaced and what it left."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    """One module or processor. `reason` says why it was left, or what limits the gain where it was replaced."""

    path: str
    kind: str
    reason: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """The state at the call. A module left for a temporary reason is accelerated once it no longer applies."""

    model: str
    replaced: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __repr__(self) -> str:
        if not self.replaced and not self.left:
            return f"{self.model}: found nothing that avkernels can accelerate"
        heading = f"{self.model}: {len(self.replaced)} replaced, {len(self.left)} left"
        return "\n".join([heading, *_format_entries("replaced", self.replaced), *_format_entries("left", self.left)])


def _format_entries(status: str, entries: tuple[Entry, ...]) -> list[str]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.kind, entry.reason].append(entry.path or "the model itself")
    return [
        f"  {status} {len(paths)} x {kind} ({_abbreviate_paths(paths)})" + (f": {reason}" if reason else "")
        for (kind, reason), paths in groups.items()
    ]


def _abbreviate_paths(paths: list[str]) -> str:
    return ", ".join(paths if len(paths) <= 3 else (paths[0], "...", paths[-1]))
