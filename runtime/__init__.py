"""Executors for IR of any level, and what they need: weights, the KV cache and compiled kernels."""
