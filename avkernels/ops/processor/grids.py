"""The module path of `Tiling` in pickles of release 0.1.0."""

from avkernels.ops.processor.families.anyres import Tiling

__all__ = ["Tiling"]
