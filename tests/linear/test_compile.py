"""The kernels compile without a GPU, and the Hopper ones without spills."""

import pytest
import torch

from avkernels.kernels.hopper.float32_linear.config import Float32LinearSpec
from avkernels.kernels.hopper.linear.config import (
    MAX_FLOAT8_TILE_ROWS,
    TILE_ROWS,
    LayerNormSpec,
    LinearSpec,
    SplitLinearSpec,
)
from avkernels.kernels.hopper.subsampling.config import SubsamplingSpec
from avkernels.kernels.problems.linear import LayerNormCall, LinearCall
from avkernels.kernels.problems.local_attention import LocalAttentionCall
from avkernels.kernels.problems.rowwise import RowwiseCall
from avkernels.kernels.problems.subsampling import SubsamplingCall
from tests.assembly import compile_to_assembly
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches

SHAPES = (1, 2000, 256), (256, 256), (256,), (256, 1, 3, 3)


@pytest.mark.parametrize(("dtype", "activation"), [("bfloat16", "none"), ("bfloat16", "silu"), ("float16", "gelu")])
def test_the_largest_tile(dtype, activation):
    assembly = compile_to_assembly(LinearSpec(dtype, activation, max(TILE_ROWS)))
    assert assembly.uses_wgmma and assembly.uses_tma and not assembly.spill_count


@pytest.mark.parametrize("activation", ["none", "silu"])
def test_the_largest_float8_tile(activation):
    assembly = compile_to_assembly(LinearSpec("bfloat16", activation, MAX_FLOAT8_TILE_ROWS, float8_width=1024))
    assert "QGMMA" in assembly.sass and not assembly.spill_count


@pytest.mark.parametrize(
    "spec",
    [
        SplitLinearSpec("bfloat16", "none", 128, 1),
        SubsamplingSpec("float16", "relu"),
        SubsamplingSpec("bfloat16", "silu"),
    ],
    ids=str,
)
def test_other_tensor_core_kernels(spec):
    assembly = compile_to_assembly(spec)
    assert assembly.uses_wgmma and assembly.uses_tma and not assembly.spill_count


@pytest.mark.parametrize(
    "spec",
    [
        Float32LinearSpec("silu", 128, False),
        Float32LinearSpec("none", 128, False),
        Float32LinearSpec("none", 256, True),
    ],
    ids=str,
)
def test_the_largest_float32_tiles(spec):
    assembly = compile_to_assembly(spec)
    assert assembly.uses_wgmma and assembly.uses_tma and not assembly.spill_count
    assert assembly.sass.count("WARPGROUP.DEPBAR") == 2 - spec.is_tf32  # ptxas adds no wait of its own


def test_layer_norm():
    assert not compile_to_assembly(LayerNormSpec("float16", "float32", "float32", 4096)).spill_count


def launch_triton_kernels(architecture):
    from avkernels.kernels.triton import linear, local_attention, rowwise, subsampling

    x, weight, vector, filters = (torch.zeros(shape, dtype=torch.bfloat16) for shape in SHAPES)
    row_count, lengths = torch.tensor(5, dtype=torch.int32), torch.tensor([5])
    linear.run_linear(LinearCall(x, weight, None, None, vector, None, None, x, None, None, row_count, "none", 0.5))
    linear.run_linear(LinearCall(x[:, :9], weight, *[None] * 9, "gelu", 1.0))
    linear.run_layer_norm(LayerNormCall(x, vector, vector, row_count, 1e-5, x.dtype))
    subsampling.subsample_frames(SubsamplingCall(x[..., :80, None], filters, vector, filters, vector, lengths, 1))
    subsampling.subsample_frames(SubsamplingCall(x.view(1, -1, 20, 256), filters, vector, None, None, None, 1))
    limits, heads = [vector[0]] * 6, x.view(1, -1, 2, 128)
    tensors = x, vector[:128], None, None, weight[:5, :128], *limits[:5]
    rowwise.make_launcher(RowwiseCall(*tensors, 9.0, 1e-5, 1.0, "sigmoid", "silu", False, x.dtype))(*tensors)
    masks = torch.ones(1, 167, 12, 24, dtype=torch.bool), torch.ones(1, 2000, dtype=torch.bool)
    tensors = heads, heads, heads, heads[0, :13], vector[:128], *limits[:2], *masks, *limits
    local_attention.make_launcher(LocalAttentionCall(*tensors, 12, 24, 12, 0.1, 2.0, -1e9))(*tensors)


@pytest.mark.parametrize("architecture", [80, 86, 100, 120])
def test_triton_kernels_fit(architecture):
    pytest.importorskip("triton")
    kernels = compile_launches(launch_triton_kernels, architecture)
    assert all(kernel.shared <= SHARED_MEMORY_BYTES[architecture] for kernel in kernels)
    assert ["mma" in kernel.ptx for kernel in kernels] == [True, True, False, True, False, False, True]
