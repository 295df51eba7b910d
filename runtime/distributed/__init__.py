"""Tensor parallelism: the ranks, and the memory that they share."""
