"""Reads weights, and encodes them in fewer bytes."""
