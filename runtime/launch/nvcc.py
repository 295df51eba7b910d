"""Compiles printed CUDA, and keeps the result in the compile cache."""

import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from mpk.common.errors import Error
from mpk.runtime.launch import compile_cache, stalls

OPTIONS = ["-std=c++17", "-w"]
FAILED = "nvcc failed; `mpk compile --emit cuda` prints its input\n{}"
# PyCUDA passes on ptxas's remarks about speed, of which a user can mend none.
warnings.filterwarnings("ignore", "The CUDA compiler succeeded", module=r"mpk\.")


def obstacle() -> str | None:
    if shutil.which("nvcc") is None:
        return "nvcc is not on the PATH; install the CUDA toolkit, or add its bin folder to the PATH"
    return None


def compile_source(source: str, arch: int, kind: str = "cubin") -> bytes:
    """By PyCUDA, for a kernel that is about to run."""

    def build() -> bytes:
        import pycuda.compiler
        import pycuda.driver

        where = {"arch": arch_name(arch, kind), "target": kind, "include_dirs": [str(compile_cache.INCLUDE)]}
        try:  # PyCUDA's own cache would preprocess the source at every start
            return bytes(pycuda.compiler.compile(source, options=OPTIONS, no_extern_c=True, cache_dir=False, **where))
        except pycuda.driver.CompileError as error:
            raise Error(FAILED.format(error.stderr)) from None

    return _cached(source, arch, kind, "", build)


def compile_without_driver(source: str, arch: int, steps: list[list[str]] | None = None, libraries: str = "") -> bytes:
    """A cubin, where PyCUDA cannot serve: it neither loads without a driver, nor links.

    Each of `steps` has nvcc's further arguments. They lead from kernel.cu to kernel.cubin, and may use `libraries`.
    """

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cu").write_text(source, "utf-8")
            for step in steps or [["kernel.cu"]]:
                command = ["nvcc", "--cubin", f"-arch={arch_name(arch)}", *OPTIONS, f"-I{compile_cache.INCLUDE}", *step]
                result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
                if result.returncode:
                    raise Error(FAILED.format(result.stderr))
            return Path(folder, "kernel.cubin").read_bytes()

    return _cached(source, arch, "cubin", f"{steps} {libraries}" if steps else "", build)


def arch_name(arch: int, kind: str = "cubin") -> str:
    """wgmma needs sm_90a, whose PTX no later GPU would take."""
    return f"sm_{arch}a" if (arch, kind) == (90, "cubin") else f"sm_{arch}"


def _cached(source: str, arch: int, kind: str, linking: str, build: Callable[[], bytes]) -> bytes:
    if missing := obstacle():
        raise Error(missing)
    version = subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout
    key = [source, version, f"{arch} {OPTIONS} {linking}", *compile_cache.header_texts(compile_cache.INCLUDE)]
    binary = compile_cache.contents_of(compile_cache.cached(key, f".{kind}", build))
    return stalls.with_safe_stalls(binary) if kind == "cubin" and arch <= stalls.LAST_ARCH else binary
