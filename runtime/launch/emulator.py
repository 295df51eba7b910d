"""Runs printed CUDA with no GPU: the host's C++ compiler builds it against twins of the PTX headers."""

import ctypes
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from mpk.common.errors import Error, KernelError
from mpk.lowering.layout import KERNEL_NAME, KernelLayout
from mpk.runtime.launch import compile_cache

HOST = Path(__file__).parents[1] / "host"
# Fortified longjmp refuses to change stacks, and the device code reads memory under several types.
OPTIONS = [
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-U_FORTIFY_SOURCE",
    "-fno-strict-aliasing",
    "-fvisibility-inlines-hidden",
    "-w",
]
ENTRY = f"""
template <class Launch, class Buffers>
static void enter(void (*kernel)(Launch, Buffers), const void* launch, const void* buffers) {{
  kernel(*static_cast<const Launch*>(launch), *static_cast<const Buffers*>(buffers));
}}

void machine::enter_kernel(const void* launch, const void* buffers) {{
  enter(mpk::{KERNEL_NAME}, launch, buffers);
}}
"""


def _build(source: str, suffix: str, *arguments: str) -> Path:
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise Error("the emulator needs a C++ compiler; install g++, or name one in CXX")

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "output"
            includes = [f"-I{HOST}", f"-I{compile_cache.INCLUDE}"]
            command = [compiler, *OPTIONS, *includes, *arguments, "-x", "c++", "-", "-o", str(output)]
            result = subprocess.run(command, input=source, capture_output=True, text=True)
            if result.returncode:
                raise Error(f"{compiler} failed; `mpk compile --emit cuda` prints its input\n{result.stderr[:4000]}")
            return output.read_bytes()

    version = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
    key = [source, version, *OPTIONS, *arguments, *compile_cache.header_texts(HOST, compile_cache.INCLUDE)]
    return compile_cache.cached(key, suffix, build)


def _first_seed() -> int:
    text = os.environ.get("MPK_EMULATOR_SEED") or "0"
    with Error.replacing(ValueError, f"MPK_EMULATOR_SEED must be a whole number, not {text!r}"):
        return int(text)


class EmulatorLauncher:
    def __init__(self, source: str, layout: KernelLayout, ranks: int = 1) -> None:
        self.layout, self.ranks = layout, ranks
        self.seed = _first_seed()
        """Chooses the interleaving of the next launch."""
        machine = _build((HOST / "machine.cpp").read_text(), ".o", "-c", "-O2")
        self.emulate = ctypes.CDLL(str(_build(source + ENTRY, ".so", "-shared", str(machine)))).mpk_emulate
        self.emulate.restype = ctypes.c_char_p
        self.failure: bytes | None = None
        # Not Thread.join: after Ctrl-C, it can take a running thread for a finished one.
        self.idle = threading.Event()
        self.idle.set()

    def launch(self, launch: bytes, buffers: bytes) -> None:
        def run(seed: int) -> None:
            layout = self.layout
            shape = layout.workers, self.ranks, layout.threads
            self.failure = self.emulate(launch, buffers, *shape, layout.shared_bytes, seed)
            self.idle.set()

        thread = threading.Thread(target=run, args=[self.seed], daemon=True)
        self.idle.clear()
        thread.start()
        self.seed += 1

    def enqueue(self, launch: bytes, buffers: bytes) -> None:
        """The host's memory has no stream to order its readers, so this waits."""
        self.launch(launch, buffers)
        try:
            self.wait()
        finally:  # after Ctrl-C too: the kernel must be gone before its memory is
            self.idle.wait()

    def finished(self) -> bool:
        return self.idle.is_set()

    def wait(self) -> None:
        self.idle.wait()
        if self.failure:
            raise KernelError(f"the emulated kernel failed: {self.failure.decode()}")
