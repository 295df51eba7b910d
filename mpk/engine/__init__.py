"""A language model, compiled and loaded, and the requests that it serves."""
