"""The layer API: a kernel built layer by layer, with the calls of Mirage MPK's first release."""

from torch import bfloat16, int64

from mpk.layers.kernel import PersistentKernel

__all__ = ["PersistentKernel", "bfloat16", "int64"]
