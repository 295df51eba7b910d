"""mpk compiles a model into one persistent CUDA kernel, and runs it."""

from mpk.errors import Error

__all__ = ["Error"]
