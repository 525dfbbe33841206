"""The current CUDA context of each thread.

The Hopper launchers encode TMA descriptors through the driver API, which needs a current context. A new thread has none
until it makes a runtime API call, and PyTorch makes none while its allocator has a free block.
"""

import functools
import threading
from typing import Any


class _ThreadState(threading.local):
    device_index = -1  # of the device that this thread last made current


thread_state = _ThreadState()


def make_context_current(device_index: int) -> None:
    """Make the primary context of PyTorch's current device current, unless another context of that device is."""
    if thread_state.device_index == device_index:
        return
    from cuda.bindings import driver

    device = _get_result(driver.cuDeviceGet(device_index))
    status, current_device = driver.cuCtxGetDevice()
    if status != driver.CUresult.CUDA_SUCCESS or int(current_device) != int(device):
        _get_result(driver.cuCtxSetCurrent(_retain_primary_context(int(device))))
    thread_state.device_index = device_index


@functools.cache
def _retain_primary_context(device: int) -> Any:
    from cuda.bindings import driver

    return _get_result(driver.cuDevicePrimaryCtxRetain(driver.CUdevice(device)))


def _get_result(status_and_result: tuple[Any, ...]) -> Any:
    if status := status_and_result[0]:
        raise RuntimeError(f"the CUDA driver could not make the device's context current: {status!r}")
    return status_and_result[-1]
