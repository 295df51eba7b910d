"""mpk compiles a model into one persistent CUDA kernel, and runs it."""

import importlib
from typing import TYPE_CHECKING

from mpk.errors import Error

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
    from mpk.compiler import compile, import_module
    from mpk.embedding import emit_cuda, run_pipeline
    from mpk.language.op import custom_op
    from mpk.layers import PersistentKernel, bfloat16, int64
    from mpk.llm import LLM
    from mpk.loader import load
    from mpk.search import equivalent, superoptimize
else:
    # These need torch, which takes seconds to import, and which the compiler proper never loads.
    _HOMES = {
        "LLM": "mpk.llm",
        "load": "mpk.loader",
        **dict.fromkeys(("compile", "import_module"), "mpk.compiler"),
        **dict.fromkeys(("run_pipeline", "emit_cuda"), "mpk.embedding"),
        **dict.fromkeys(("PersistentKernel", "bfloat16", "int64"), "mpk.layers"),
        **dict.fromkeys(("equivalent", "superoptimize"), "mpk.search"),
        "custom_op": "mpk.language.op",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'mpk' has no attribute '{name}'")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
