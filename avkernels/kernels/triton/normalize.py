"""The last step of every AnyRes kernel: normalise uint8 pixel values and store them."""

import triton
import triton.language as tl


@triton.jit
def store_normalized(pointers, levels, scale, shift, mask):  # type: ignore[no-untyped-def]
    """Store level * scale + shift in fp32, rounded once to the pointers' dtype."""
    tl.store(pointers, (levels.to(tl.float32) * scale + shift).to(pointers.dtype.element_ty), mask)
