"""Passes from tensor IR to tensor IR: they decide what shares a task, and roll the layers into a loop."""
