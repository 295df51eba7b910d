"""The tile language of `mpk.custom_op`."""
