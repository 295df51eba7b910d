"""The calls of the driver that PyCUDA lacks, through NVIDIA's own bindings."""

import ctypes
import importlib
from functools import cache
from typing import Any

from mpk.common.errors import Error
from mpk.lowering.layout import KERNEL_NAME, KernelLayout

DEFAULT_STREAM = 0


@cache
def bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        raise Error(f"{name} failed with {status.name}; `mpk doctor` checks the driver and nvcc")
    return list(results)


def capture_on(stream: int) -> int | None:
    """The number of the capture that the stream is part of."""
    if stream == DEFAULT_STREAM:
        return None
    capturing, number, *_ = call("cuStreamGetCaptureInfo", stream)
    return int(number) if capturing else None


def wait_for_stream(waiting: int, other: int) -> None:
    (event,) = call("cuEventCreate", int(bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING))
    call("cuEventRecord", event, other)
    call("cuStreamWaitEvent", waiting, event, 0)
    call("cuEventDestroy", event)


def load_module(binary: bytes) -> int:
    """A cubin or PTX, into the current context. PyCUDA would hide the handle."""
    status, module = bindings().cuModuleLoadData(binary + b"\0")
    if status:
        raise Error(
            f"the driver does not load the kernel ({status.name}); "
            "it needs free memory, and must be as new as the nvcc that compiled it"
        )
    return int(module)


class PreparedLaunch:
    """A launch on a stream that is known by its handle. One thread at a time may use it."""

    def __init__(self, module: int, layout: KernelLayout, ranks: int) -> None:
        driver = bindings()
        (function,) = call("cuModuleGetFunction", module, KERNEL_NAME.encode())
        shared_bytes = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, shared_bytes, layout.shared_bytes)
        self._function, self._launch = function, driver.cuLaunchKernelEx
        self._parameters = (ctypes.c_char_p * 2)()
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = layout.workers, ranks, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = layout.threads, 1, 1
        config.sharedMemBytes = layout.shared_bytes
        # Workers wait for each other, so a cooperative launch starts all of them or none.
        together, pairs = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
        together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        together.value.cooperative = 1
        # Such a launch must be told of clusters, though the kernel declares them.
        pairs.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        pairs.value.clusterDim.x, pairs.value.clusterDim.y, pairs.value.clusterDim.z = 2, 1, 1
        attributes = [together, pairs] if layout.paired else [together]
        config.attrs, config.numAttrs = attributes, len(attributes)

    def move_to(self, stream: int) -> None:
        self._config.hStream = stream

    def __call__(self, launch: bytes, buffers: bytes) -> None:
        parameters = self._parameters
        parameters[0], parameters[1] = launch, buffers
        (status,) = self._launch(self._config, self._function, ctypes.addressof(parameters), 0)
        if status and status.name == "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE":
            raise Error(
                f"the kernel needs {self._config.gridDimX * self._config.gridDimY} SMs at once, and this process may "
                "not use so many; lift its MPS limit, or compile for fewer"
            )
        if status:
            raise Error(f"the kernel's launch failed with {status.name}; `mpk doctor` checks the driver and nvcc")
