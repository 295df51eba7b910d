"""When drafts are worth checking."""

LOSS = 0.02
"""Drafts that never match cost about this share of the time."""
PROBE_STEPS = 2
"""Until they have paid, a launch with drafts gets only the tokens that so many steps could give."""


class Backoff:
    """Compares launches by the clock, since what a step with drafts costs depends on the model, batch and context."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._plain: dict[int, float] = {}
        """By the size of the batch, the seconds of the latest plain step."""
        self._debt = 0.0
        self._pays = False

    def draft_for(self, batch: int, tokens: int) -> int:
        """How many of the `tokens` that a launch could give each request it should make with drafts. May be none."""
        if batch not in self._plain or self._debt > 0 or tokens < 2:
            return 0
        return tokens if self._pays else min(tokens, PROBE_STEPS * self.width)

    def note(self, batch: int, drafted: bool, tokens: float, seconds: float) -> None:
        """A launch gave its average request so many tokens."""
        if drafted:
            self._debt = max(seconds - tokens * self._plain[batch], 0)
            self._pays = not self._debt
            return
        self._debt -= LOSS * seconds
        if tokens >= self.width:  # in a shorter one, the launch itself would count for too much
            self._plain[batch] = seconds / tokens
