"""Tells a fault on the device from an ordinary error.

Kernels run after their launch has returned, so a fault is raised by whichever call next talks to the device. Its type
does not tell: Triton, cuBLAS and NCCL raise `RuntimeError`, and so does vLLM when it passes a worker's error on.
"""

# The runtime's own words for the errors that a running kernel causes. A refused launch or a lack of memory is not
# among them, since that is raised at once. Only these constants are recorded, and never the error's message.
FAULTS = (
    "illegal memory access",
    "device-side assert",
    "misaligned address",
    "illegal instruction",
    "unspecified launch failure",
    "launch timed out",
    "hardware stack error",
    "invalid program counter",
    "operation not supported on global/shared address space",
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "CUBLAS_STATUS_EXECUTION_FAILED",
    "CUBLAS_STATUS_INTERNAL_ERROR",
    "HIPBLAS_STATUS_EXECUTION_FAILED",
    "CUDNN_STATUS_EXECUTION_FAILED",
    "unhandled cuda error",
)
_MAX_SEARCHED_CHARACTERS = 8192
_MAX_CHAIN = 8


def named_in(message: str) -> str:
    """The fault that an error's message tells of, or an empty string."""
    searched = message[:_MAX_SEARCHED_CHARACTERS]
    return next((each for each in FAULTS if each in searched), "")


def behind(error: BaseException | None) -> str:
    """The fault behind this error or one that led to it, or an empty string."""
    for _ in range(_MAX_CHAIN):
        if error is None:
            break
        # The arguments are read in place of `str(error)`, which may run the engine's code.
        if fault := named_in(" ".join(each for each in error.args if type(each) is str)):
            return fault
        error = error.__cause__ or error.__context__
    return ""
