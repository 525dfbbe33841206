"""Operations on many registers at once.

The compile time of a conv is proportional to the number of operations that it traces, and indexing a tensor traces
about ten for each element.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

_VALUES_PER_STATEMENT = 8


def get_accumulator_index(value: int, half: int) -> int:
    """`value` counts a thread's values of one of its two pixels in a block."""
    return 4 * (value // 2) + 2 * half + value % 2


def read_registers(block: cute.Tensor) -> list[Float32]:
    return [Float32(llvm.load(Float32.mlir_type, pointer)) for pointer in _list_pointers(block)]


def write_registers(block: cute.Tensor, values: Sequence[Float32]) -> None:
    for pointer, value in zip(_list_pointers(block), values, strict=True):
        llvm.store(value.ir_value(), pointer)


def _list_pointers(block: cute.Tensor) -> list[ir.Value]:
    base, flags = block.iterator.llvm_ptr, llvm.GEPNoWrapFlags.none
    return [llvm.getelementptr(base.type, base, [], [i], Float32.mlir_type, flags) for i in range(cute.size(block))]


def multiply_add_registers(
    values: Sequence[Float32], factors: Any, addends: Sequence[Float32], predicate: Int32
) -> list[Float32]:
    """`multiply_add_in_place` of each value. `factors` is one for all values, or a list."""
    factors = factors if isinstance(factors, list) else [Float32(Float32(factors).ir_value())] * len(values)
    results = []
    for batch in itertools.batched(zip(values, factors, addends, strict=True), _VALUES_PER_STATEMENT):
        count = len(batch)
        operands = [operand.ir_value() for column in zip(*batch, strict=True) for operand in column]
        body = "".join(f"@p fma.rn.f32 ${i}, ${i}, ${2 * count + i}, ${3 * count + i}; " for i in range(count))
        result = llvm.inline_asm(
            llvm.StructType.get_literal([Float32.mlir_type] * count),
            [*operands, predicate.ir_value()],
            f"{{ .reg .pred p; setp.ne.b32 p, ${4 * count}, 0; {body}}}",
            ",".join(["=&f"] * count + [str(index) for index in range(count)] + ["f"] * (2 * count) + ["r"]),
        )
        results += [Float32(llvm.extractvalue(Float32.mlir_type, result, [index])) for index in range(count)]
    return results


def load_volatile(address: Int32) -> list[Float32]:
    """Load two values from shared memory. ptxas would merge equal plain loads, and spill their results."""
    code = "ld.volatile.shared.v2.f32 {$0, $1}, [$2];"
    result_type = llvm.StructType.get_literal([Float32.mlir_type] * 2)
    result = llvm.inline_asm(result_type, [address.ir_value()], code, "=f,=f,r,~{memory}", has_side_effects=True)
    return [Float32(llvm.extractvalue(Float32.mlir_type, result, [index])) for index in range(2)]


def round_values(values: Sequence[Float32], dtype: Any) -> list[Any]:
    """`convert_from_float32` with one operation for each pair."""
    if dtype is Float32 or len(values) == 1:
        return [value.to(dtype) for value in values]
    code = f"cvt.rn.{'bf16x2' if dtype is cutlass.BFloat16 else 'f16x2'}.f32 $0, $2, $1;"
    pairs = itertools.batched([value.ir_value() for value in values], 2)
    return [Int32(llvm.inline_asm(Int32.mlir_type, list(pair), code, "=r,f,f")) for pair in pairs]
