"""Scheduled IR to CUDA text."""
