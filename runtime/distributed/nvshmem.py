"""Builds and launches a kernel that has far peers, with the NVSHMEM that comes with torch's CUDA builds."""

import importlib.util
from pathlib import Path

import torch

from mpk.common.errors import CAUSE, Error
from mpk.runtime.launch.driver_calls import load_module
from mpk.runtime.launch.gpu import GpuLauncher
from mpk.runtime.launch.nvcc import compile_without_driver

REGISTERS = 168
"""What a thread has in a block of 9 to 12 warps. In relocatable code, launch bounds do not bind a kernel's callees."""


def package_folder() -> Path:
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvshmem")
    if not (spec and spec.submodule_search_locations):
        raise Error("some GPUs reach each other only by NVSHMEM, whose package is missing; install torch with pip")
    return Path(spec.submodule_search_locations[0])


def compile_and_link(source: str, arch: int) -> bytes:
    package = package_folder()
    own = ["-rdc=true", f"-maxrregcount={REGISTERS}", f"-I{package / 'include'}", "kernel.cu", "-o", "own.cubin"]
    link = ["-dlink", "own.cubin", f"-L{package / 'lib'}", "-lnvshmem_device", "-o", "kernel.cubin"]
    release = (package / "include" / "non_abi" / "nvshmem_version.h").read_text()
    return compile_without_driver(source, arch, [own, link], release)


class NvshmemLauncher(GpuLauncher):
    def _load(self, source: str, arch: int) -> int:
        module = load_module(compile_and_link(source, arch))  # never unloaded: NVSHMEM keeps addresses in it
        with Error.replacing(RuntimeError, f"NVSHMEM refuses the kernel; NVSHMEM_DEBUG=INFO shows why ({CAUSE})"):
            torch._C._distributed_c10d._nvshmemx_cumodule_init(module)
        return module
