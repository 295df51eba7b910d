"""A transformers causal language model as one decode step."""
