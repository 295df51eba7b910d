"""Passes from IR to IR, one in each file. `pipeline.py` lists them in order."""
