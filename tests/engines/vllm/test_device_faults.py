"""Device faults are recognised in the words of the CUDA runtime that comes with torch. It needs no GPU to give them."""

import ctypes
from pathlib import Path

import pytest
import torch

from otel_llm_inference import device_faults

# `cudaError_t`. The runtime's manual says of the first that the process must be started again.
FROM_A_RUNNING_KERNEL = 214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719
FROM_THE_CALL_ITSELF = 1, 2, 9, 209, 701


def error_for(code):
    runtime = ctypes.CDLL(str(next(Path(torch.__file__).parents[1].glob("nvidia/*/lib/libcudart.so*"))))
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    return torch.AcceleratorError(f"CUDA error: {runtime.cudaGetErrorString(code).decode()}")


@pytest.mark.parametrize("code", [*FROM_A_RUNNING_KERNEL, *FROM_THE_CALL_ITSELF])
def test_only_an_error_of_a_running_kernel_is_a_device_fault(code):
    assert bool(device_faults.behind(error_for(code))) == (code in FROM_A_RUNNING_KERNEL), error_for(code)
