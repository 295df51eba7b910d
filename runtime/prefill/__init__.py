"""Runs prompts with torch's kernels, to fill the KV cache."""
