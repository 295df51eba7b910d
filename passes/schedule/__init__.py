"""Passes on tasks: buffers, events, workers and signals, and the proof that the schedule is safe."""
