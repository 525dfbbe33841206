"""Vector and matrix loads and stores by byte address. Shared-memory addresses are Int32, and global ones Int64."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass._mlir.dialects import llvm
from cutlass.experimental import primitives

from avkernels.kernels.hopper.common.arithmetic import select_value
from avkernels.kernels.hopper.common.conversions import convert_to_float32
from avkernels.kernels.hopper.common.tma import get_raw_pointer

_INTEGER_TYPES = {16: cutlass.Int16, 32: Int32, 64: cutlass.Int64}


def make_pointer(address: Any, dtype: Any, alignment: int | None = None) -> cute.Pointer:
    space = cutlass.AddressSpace.smem if address.dtype.width == 32 else cutlass.AddressSpace.gmem
    return cute.make_ptr(dtype, address, space, assumed_align=alignment or dtype.width // 8)


def load_vector(address: Any, dtype: Any = Int32, count: int = 1) -> list[Any]:
    """One aligned access of up to 16 bytes."""
    values = _make_vector(address, dtype, count).load()
    return [values[index] for index in range(count)]


def store_vector(address: Any, values: Sequence[Any]) -> None:
    """One aligned access of up to 16 bytes."""
    fragment = cute.make_rmem_tensor(len(values), values[0].dtype)
    for index, value in enumerate(values):
        fragment[index] = value
    _make_vector(address, values[0].dtype, len(values)).store(fragment.load())


@cute.jit
def copy_bytes(target: Any, source: Any, start: Int32, stop: Int32) -> None:
    """For the end of a tensor, where a whole vector would reach past its memory."""
    for offset in cutlass.range(start, stop, unroll=1):
        store_vector(target + offset, load_vector(source + offset, cutlass.Int8))


def load_if(condition: Any, address: Any, dtype: Any = Int32, count: int = 1) -> list[Any]:
    """`load_vector` as one predicated instruction, where a DSL `if` would branch. A false `condition` gives zeros."""
    access, kind = _describe_access(address, dtype, count)
    word = _INTEGER_TYPES[dtype.width]
    zeros = "".join(f"mov.b{dtype.width} ${index}, 0; " for index in range(count))
    targets = ", ".join(f"${index}" for index in range(count))
    types = [word.mlir_type] * count
    result = _emit_predicated(
        f"{zeros}@p ld.{access} {{{targets}}}, [${count + 1}];",
        llvm.StructType.get_literal(types) if count > 1 else types[0],
        [f"=&{kind}"] * count,
        condition,
        address,
    )
    words = [llvm.extractvalue(types[0], result, [index]) for index in range(count)] if count > 1 else [result]
    return [word(value).bitcast(dtype) for value in words]


def store_if(condition: Any, address: Any, values: Sequence[Any]) -> None:
    """`store_vector` as one predicated instruction."""
    dtype = values[0].dtype
    access, kind = _describe_access(address, dtype, len(values))
    words = [(kind, value.bitcast(_INTEGER_TYPES[dtype.width])) for value in values]
    sources = ", ".join(f"${index + 2}" for index in range(len(values)))
    _emit_predicated(f"@p st.{access} [$1], {{{sources}}};", None, [], condition, address, *words)


def _describe_access(address: Any, dtype: Any, count: int) -> tuple[str, str]:
    space = "shared" if address.dtype.width == 32 else "global"
    return f"{space}{f'.v{count}' if count > 1 else ''}.b{dtype.width}", {16: "h", 32: "r", 64: "l"}[dtype.width]


def _emit_predicated(code: str, result: Any, outputs: list[str], condition: Any, address: Any, *inputs: Any) -> Any:
    operands = [("r", Int32(cutlass.Boolean(condition))), ("r" if address.dtype.width == 32 else "l", address), *inputs]
    return llvm.inline_asm(
        result,
        [value.ir_value() for _, value in operands],
        f"{{ .reg .pred p; setp.ne.b32 p, ${len(outputs)}, 0; {code} }}",
        ",".join([*outputs, *(kind for kind, _ in operands), "~{memory}"]),
        has_side_effects=True,
    )


def load_matrices(address: Int32, *, transpose: bool = False) -> list[Int32]:
    """ldmatrix of four 8x8 matrices. Lane l gives the address of row l % 8 of matrix l // 8."""
    words = primitives.ldmatrix(get_raw_pointer(make_pointer(address, Int32, 16)), 4, _get_matrix_layout(transpose))
    return [Int32(words[index]) for index in range(4)]


def store_matrices(address: Int32, words: Sequence[Int32], *, transpose: bool = False) -> None:
    """stmatrix of 1, 2 or 4 matrices, addressed as in `load_matrices`."""
    primitives.stmatrix(get_raw_pointer(make_pointer(address, Int32, 16)), list(words), _get_matrix_layout(transpose))


def transpose_matrix(word: Int32) -> Int32:
    """movmatrix: this lane's word of the transpose of an 8x8 matrix."""
    code = "movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[word])


def _make_vector(address: Any, dtype: Any, count: int) -> cute.Tensor:
    return cute.make_tensor(make_pointer(address, dtype, count * dtype.width // 8), cute.make_layout(count))


def _get_matrix_layout(transpose: bool) -> Any:
    return primitives.MMALayout.COL if transpose else primitives.MMALayout.ROW


def load_half_if(condition: Any, address: Any) -> Int32:
    """Return 16 bits in a word's low half, or 0 if `condition` is false."""
    return Int32(load_if(condition, address, cutlass.Int16)[0]) & 0xFFFF


def load_eight_floats(address: Any, dtype: Any) -> list[Any]:
    """Load one aligned vector of a 16-bit `dtype`, as float32."""
    return convert_to_float32(load_vector(address, Int32, 4), dtype)


def load_row_count(address: Any, capacity: Int32) -> Int32:
    """Return the int32 at `address`, clamped to [0, capacity], or `capacity` if `address` is 0."""
    count = cutlass.max(cutlass.min(load_if(address != 0, address)[0], capacity), Int32(0))
    return cute.arch.make_warp_uniform(select_value(address != 0, count, capacity))
