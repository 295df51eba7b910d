"""Compiles printed CUDA, and launches it on a GPU or in the emulator."""
