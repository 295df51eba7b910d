"""Continuous batching: requests join and leave while others decode, in one pool of cache pages."""
