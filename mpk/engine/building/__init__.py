"""From a model to its kernels, within a budget of memory."""
