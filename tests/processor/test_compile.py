"""What the resize kernels compile to, with no GPU."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from avkernels import AnyResProcessor
from avkernels.dispatch import resize
from avkernels.dispatch.backend import TARGETS
from avkernels.dispatch.resize import SPECS
from avkernels.kernels.resize_plan import BICUBIC, JOB, LANCZOS, BatchLayout, ColorParams, TargetFormat
from tests.assembly import compile_to_assembly
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches


@pytest.mark.parametrize(("dtype", "weight_size"), [(torch.float32, 2), (torch.bfloat16, 4), (torch.uint8, 2)])
def test_hopper_uses_the_tensor_cores_and_does_not_spill(dtype, weight_size):
    assembly = compile_to_assembly(SPECS[dtype, weight_size])
    assert "IMMA.16832" in assembly.sass
    assert assembly.spill_count == 0


def test_hopper_launcher_makes_the_context_current_before_the_launch(monkeypatch):
    pytest.importorskip("cutlass.cute")
    calls = Mock()
    monkeypatch.setattr(resize, "get_gpu_info", lambda device: TARGETS["H100"])
    monkeypatch.setattr(resize, "make_context_current", calls.make_context_current)
    monkeypatch.setattr(resize.compile_cache, "load_kernel", lambda spec: calls.kernel)
    monkeypatch.setattr(resize.compile_cache, "compile_kernels", lambda specs: None)
    monkeypatch.setattr(resize, "_get_launcher", resize._get_launcher.__wrapped__)
    processor = AnyResProcessor("internvl", size=32, image_mean=0.5, image_std=0.5, device="cpu")
    tiles = processor(torch.zeros(3, 32, 64, dtype=torch.uint8))["pixel_values"]
    assert [name for name, _, _ in calls.mock_calls] == ["make_context_current", "kernel"]
    _, _, output, _, block_count, band_height, *_ = calls.kernel.call_args.args
    assert output.data_ptr() == tiles.data_ptr() and (block_count, band_height) == (12, 16)


def launch_triton(architecture):
    from avkernels.kernels.triton.resize import launch_resize

    table, workspace = torch.empty(64, dtype=torch.int64), torch.empty(64, dtype=torch.uint8)
    for radius, weight_size, dtype in ((BICUBIC, 2, torch.bfloat16), (LANCZOS, 4, torch.uint8)):
        layout = BatchLayout(np.zeros(1, JOB), TargetFormat(16, 4), radius, weight_size, 16, 48, 32)
        colors = ColorParams((1.0,) * 3, (0.0,) * 3, (0,) * 3)
        launch_resize(table, workspace, 1, layout, colors, torch.empty(48, dtype=dtype))


@pytest.mark.parametrize("architecture", [80, 86, 89, 100, 120])
def test_triton_fits_other_gpus(architecture):
    pytest.importorskip("triton")
    kernels = compile_launches(launch_triton, architecture)
    assert len(kernels) == 4
    assert all(kernel.shared <= SHARED_MEMORY_BYTES[architecture] for kernel in kernels)
