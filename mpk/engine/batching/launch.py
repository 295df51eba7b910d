"""What the scheduler knows of a launch while it runs."""

from mpk.engine.batching.request import Request


class Launch:
    def __init__(self, running: list[Request], steps: int, began: float) -> None:
        self.running, self.steps, self.began = running, steps, began
        self.taken = [0] * len(running)
        """How many tokens each request has been given."""
        self.heard = False
        """Whether its listener has been called."""
        self.stops = False

    def take(self, made: list[list[int]]) -> None:
        for request, tokens, taken in zip(self.running, made, self.taken, strict=False):
            request.add(tokens[taken:] if taken else tokens)
        self.taken = list(map(len, made))
