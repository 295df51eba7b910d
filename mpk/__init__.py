"""mpk compiles a model into one persistent CUDA kernel, and runs it."""

import importlib
from typing import TYPE_CHECKING

from mpk.common.errors import Error

__all__ = [
    "LLM",
    "Error",
    "PersistentKernel",
    "bfloat16",
    "compile",
    "custom_op",
    "emit_cuda",
    "equivalent",
    "import_module",
    "int64",
    "load",
    "run_pipeline",
    "superoptimize",
]

if TYPE_CHECKING:
    from torch import bfloat16, int64

    from mpk.engine.llm import LLM
    from mpk.frontend.language.op import custom_op
    from mpk.interop.api import emit_cuda, run_pipeline
    from mpk.layers.kernel import PersistentKernel
    from mpk.modules.compile import compile, import_module
    from mpk.modules.load import load
    from mpk.search.api import equivalent, superoptimize
else:
    # These need torch, which takes seconds to import, and which the compiler proper never loads.
    _HOMES = {
        "LLM": "mpk.engine.llm",
        "load": "mpk.modules.load",
        **dict.fromkeys(("compile", "import_module"), "mpk.modules.compile"),
        **dict.fromkeys(("run_pipeline", "emit_cuda"), "mpk.interop.api"),
        "PersistentKernel": "mpk.layers.kernel",
        **dict.fromkeys(("bfloat16", "int64"), "torch"),
        **dict.fromkeys(("equivalent", "superoptimize"), "mpk.search.api"),
        "custom_op": "mpk.frontend.language.op",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'mpk' has no attribute '{name}'")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
