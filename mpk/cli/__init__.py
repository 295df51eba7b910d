"""The `mpk` and `mpk-opt` commands."""
