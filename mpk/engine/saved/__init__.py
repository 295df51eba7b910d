"""Saved programs: a model's IR and kernels in a folder, from which it starts without the compiler."""
