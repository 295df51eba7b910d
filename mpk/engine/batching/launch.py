"""What the scheduler knows of a launch while it runs."""

from collections.abc import Callable

from mpk.engine.batching.request import Request


class Launch:
    def __init__(
        self, running: list[Request], steps: int, began: float, steps_so_far: Callable[[list[list[int]]], list[int]]
    ) -> None:
        self.running, self.steps, self.began = running, steps, began
        self._steps_so_far, self._steps_before = steps_so_far, [request.steps for request in running]
        self.taken = [0] * len(running)
        """How many tokens each request has been given."""
        self.heard = False
        """Whether its listener has been called."""
        self.stops = False

    def take(self, made: list[list[int]]) -> None:
        counts = self.taken, self._steps_before, self._steps_so_far(made)
        for request, tokens, taken, before, steps in zip(self.running, made, *counts, strict=False):
            if not request.over:
                request.steps = before + steps
            request.add(tokens[taken:] if taken else tokens)
        self.taken = list(map(len, made))
