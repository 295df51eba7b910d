"""Ordinary modules and IR files as callables: `mpk.compile`, the torch.compile backend and `mpk.load`."""
