"""Traces a function of tensors into ATen ops, and imports those."""
