"""Select the padding passes of a conv's gradients. They are bound by memory, so sm90 runs the Triton ones."""

import importlib
from typing import Any

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.problems.tensor import TensorLayout

_MAX_TRITON_FRAME_PIXELS = 2**30


def load_border_passes(dy: TensorLayout, gpu: Gpu | None) -> Any:
    """Return the module with `pad_frames` and `fold_frames` for a conv whose output gradient is `dy`."""
    fits = (dy.shape[3] + 2) * (dy.shape[4] + 2) <= _MAX_TRITON_FRAME_PIXELS
    package = "triton" if fits and select_triton_backend(dy.dtype, gpu).backend == "triton" else "reference"
    return importlib.import_module(f"avkernels.kernels.{package}.borders")
