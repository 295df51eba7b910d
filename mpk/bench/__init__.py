"""Measuring a compiled model on the GPU: `mpk bench`, `mpk profile` and `mpk tune`."""
