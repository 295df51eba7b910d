"""What a request asks for, how far it has come, and how it ends."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mpk.engine.batching.pages import Lease
from mpk.generation.transcript import Transcript
from mpk.runtime.interpret.sampling import GREEDY, Sampling

FinishReason = Literal["stop", "length", "context"]


@dataclass(frozen=True)
class Completion:
    text: str | None
    """What the model adds to the prompt, without special tokens. None if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, with the stop token if there was one."""
    finish_reason: FinishReason
    """What ended it: a stop token or string, `max_new_tokens`, or a full context."""


Update = str | Completion | BaseException
"""Pieces of text come first, and then one of the others, unless the request is cancelled."""


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    wanted: int
    sampling: Sampling = GREEDY
    stop_tokens: frozenset[int] = frozenset()
    transcript: Transcript | None = None
    at_limit: FinishReason = "length"
    """Why no more than `wanted` tokens are wanted."""
    scope: str = field(default="", repr=False)
    """Only requests with the same scope share prefixes."""
    submission: object = field(default_factory=object, init=False, repr=False)
    """Requests that came together have the same, and share one place in the queue."""

    tokens: list[int] = field(default_factory=list, init=False)
    finish_reason: FinishReason | None = field(default=None, init=False)
    cancelled: bool = field(default=False, init=False)
    known: Sequence[int] = field(init=False)
    """What it brings to prefill: the prompt, and any tokens that it made before it had to start over."""
    written: int = field(default=0, init=False)
    """The positions that have their keys and values, in its pages or in a copy on the host."""
    reused: int = field(default=0, init=False)
    """The part of the prompt that other requests wrote."""
    lease: Lease = field(init=False)
    reach: int = field(init=False)
    """The positions that its lease may come to hold. LongRoPE turns all keys anew once a sequence is long."""
    number: int = field(init=False)
    """Its place in the order of first admission."""
    interrupted: bool = field(default=False, init=False)
    """Whether it has ever given up its pages."""
    saved: int = field(default=0, init=False)
    """The pages in its copy on the host."""
    report: Callable[[Update], object] = field(init=False)
    """Runs on the scheduler's thread, so it must not wait."""

    @property
    def over(self) -> bool:
        return self.cancelled or self.finish_reason is not None

    @property
    def decoding(self) -> bool:
        """Prefill leaves the last known token to the first decode step."""
        return self.written >= len(self.known) - 1

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def positions(self) -> int:
        """The most that it can write. Its last token is never fed back."""
        return len(self.prompt) - 1 + self.wanted

    def token_at(self, position: int) -> int:
        return self.prompt[position] if position < len(self.prompt) else self.tokens[position - len(self.prompt)]

    def add(self, tokens: Iterable[int]) -> None:
        """One for each step from `written` on. Those of repeated steps are dropped, as are those after the end."""
        pieces = []
        for token in tokens:
            if self.over:
                break
            self.written += 1
            if self.written < self.length:
                continue
            self.tokens.append(token)
            stopped, last = token in self.stop_tokens, len(self.tokens) == self.wanted
            if self.transcript:
                pieces.append(self.transcript.add(token, last=stopped or last, hidden=stopped))
                stopped |= self.transcript.stopped
            self.finish_reason = "stop" if stopped else self.at_limit if last else None
        if text := "".join(pieces):
            self.report(text)

    def completion(self) -> Completion:
        text = self.transcript.text if self.transcript else None
        return Completion(text, self.tokens, self.finish_reason or self.at_limit)


def together(requests: list[Request]) -> list[Request]:
    """Makes them one submission."""
    for request in requests:
        request.submission = requests[0].submission
    return requests


@dataclass(eq=False)
class Turn(Request):
    """Pages in slot 0 and the engine to itself, for a caller that runs steps on its own thread."""

    returned: threading.Event = field(default_factory=threading.Event, init=False)
