"""A program's weights and KV caches in a device's memory."""
