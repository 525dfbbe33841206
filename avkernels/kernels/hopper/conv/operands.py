"""The element type of the wgmma operands, its instruction, and rounding to it."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from avkernels.kernels.hopper.common import wgmma
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.conv.config import ConvSpec
from avkernels.kernels.hopper.conv.registers import round_values


def get_operand_dtype(spec: ConvSpec) -> Any:
    """wgmma truncates float32. A tensor map of type TF32 rounds it to nearest while loading."""
    return cutlass.TFloat32 if spec.dtype == "float32" else DTYPES[spec.dtype]


class _MmaTf32Op(warpgroup.MmaF16BF16Op):
    """The DSL's compiler has this instruction, but its Python layer has no class that accepts the type."""

    def _verify(self) -> None:
        assert self.a_dtype is cutlass.TFloat32


def make_mma(spec: ConvSpec) -> cute.TiledMma:
    """Return an MMA that adds to its accumulator."""
    dtype = get_operand_dtype(spec)
    if dtype is not cutlass.TFloat32:
        return wgmma.make_mma(dtype, spec.tile.mma_n)
    shape, major = (wgmma.MMA_M, spec.tile.mma_n, wgmma.get_mma_k(dtype)), OperandMajorMode.K
    operation = _MmaTf32Op(dtype, Float32, shape, warpgroup.OperandSource.SMEM, major, major)
    mma = cute.make_tiled_mma(cute.make_mma_atom(operation))
    mma.set(warpgroup.Field.ACCUMULATE, True)
    return mma


def round_operands(spec: ConvSpec, values: Sequence[Float32]) -> list[Int32]:
    """Return the words that hold `values`, rounded to nearest."""
    if spec.dtype != "float32":
        return round_values(values, DTYPES[spec.dtype])
    code = "cvt.rn.tf32.f32 {$w0}, {$r0};"
    return [Int32(cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[value])) for value in values]
