"""The compiled entry point of a subsampling stage."""

from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_strided_tensor
from avkernels.kernels.hopper.subsampling.config import Addresses, Geometry, SubsamplingSpec
from avkernels.kernels.hopper.subsampling.depthwise import launch_depthwise
from avkernels.kernels.hopper.subsampling.fused import launch_fused


def make_entry(spec: SubsamplingSpec) -> tuple[Callable[..., None], tuple[Any, ...]]:
    launch_kernel = launch_depthwise if spec.activation is None else launch_fused

    @cute.jit
    def launch_subsampling(y: cute.Tensor, addresses: Addresses, geometry: Geometry, stream: Any) -> None:
        launch_kernel(spec, y.iterator.toint(), addresses, geometry, stream)

    fields = make_fake_fields(Addresses, Int64), make_fake_fields(Geometry, Int32)
    return launch_subsampling, (make_fake_strided_tensor(spec.dtype, 4), *fields)
