"""The machine's two hardware limits: memory bandwidth and tensor-core rate."""

from dataclasses import dataclass

import torch

from perf.ops.base import make_normal_tensor
from perf.timing import DEVICE, ON_GPU, measure_device_seconds

# Dense bf16 TFLOP/s with fp32 accumulation, as NVIDIA states them. The first matching name is used.
_DATASHEET_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "B200": 2250,
}


@dataclass(frozen=True)
class HardwareLimits:
    """Rates are per second. `copy_rate` counts bytes read plus bytes written."""

    device: str
    copy_rate: float
    matmul_rate: float
    datasheet_rate: float | None

    @property
    def flop_rate(self) -> float:
        return self.datasheet_rate or self.matmul_rate

    def get_lower_bound(self, flops: int, byte_count: int) -> tuple[str, float]:
        """Return the limit ("compute" or "memory") that bounds this work, and the minimum time in seconds."""
        return max(
            ("compute", flops / self.flop_rate), ("memory", byte_count / self.copy_rate), key=lambda bound: bound[1]
        )

    def __str__(self) -> str:
        matmul = f"{'cuBLAS' if ON_GPU else 'matmul'} {self.matmul_rate / 1e12:,.3g} TFLOP/s"
        peak = (
            f"{self.flop_rate / 1e12:,.0f} TFLOP/s"
            if self.datasheet_rate
            else "not known, so the measured rate is used"
        )
        return f"{self.device}: measured copy {self.copy_rate / 1e9:,.0f} GB/s and {matmul}; dense bf16 peak {peak}"


def measure_hardware_limits() -> HardwareLimits:
    name = torch.cuda.get_device_name() if ON_GPU else "CPU"
    source = make_normal_tensor((2**29 if ON_GPU else 2**24,), DEVICE, torch.bfloat16)
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / measure_device_seconds(lambda: target.copy_(source))
    matrix_size = 8192 if ON_GPU else 512
    a, b = make_normal_tensor((2, matrix_size, matrix_size), DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
    matmul_rate = 2 * matrix_size**3 / measure_device_seconds(lambda: a @ b.T, milliseconds=20)
    datasheet = next((tflops * 1e12 for model, tflops in _DATASHEET_TFLOPS.items() if model in name), None)
    return HardwareLimits(name, copy_rate, matmul_rate, datasheet)
