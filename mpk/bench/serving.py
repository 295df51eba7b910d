"""What clients of the scheduler see: tokens a second under traffic, and the time to first token."""

import queue
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from mpk.engine.batching.request import Request, Update
from mpk.engine.batching.scheduler import Scheduler

RUNS = 7
"""For each time to first token, after one that warms up."""


@dataclass(frozen=True)
class Traffic:
    """Each client sends its requests one after another. Their lengths are drawn evenly from these bounds."""

    requests: int = 6
    prompts: tuple[int, int] = (256, 1792)
    answers: tuple[int, int] = (128, 384)

    @property
    def context(self) -> int:
        return self.prompts[1] + self.answers[1]


@dataclass(frozen=True)
class FirstTokens:
    prompts: Sequence[int] = (32, 128, 512, 2048, 8192)
    turn: tuple[int, int, int] | None = (1500, 400, 40)
    """A chat's prompt, its answer, and what its next turn adds."""

    @property
    def context(self) -> int:
        return max([*self.prompts, sum(self.turn or ())]) + 1

    def within(self, context: int) -> "FirstTokens":
        turn = self.turn if sum(self.turn or ()) < context else None
        return FirstTokens([length for length in self.prompts if length < context], turn)


@dataclass(eq=False)
class _Timed(Request):
    sent: float = field(default=0.0, init=False)
    first: float = field(default=0.0, init=False)
    last: float = field(default=0.0, init=False)

    def tell(self) -> None:
        had = self.told
        super().tell()
        if self.told > had:
            self.last = perf_counter()
            self.first = self.first or self.last


def _run(scheduler: Scheduler, clients: Sequence[Sequence[_Timed]]) -> float:
    """The seconds until every client has all its answers."""
    ends: queue.SimpleQueue[tuple[Sequence[_Timed], Update]] = queue.SimpleQueue()

    def send(requests: Sequence[_Timed]) -> None:
        requests[0].sent = perf_counter()
        scheduler.submit(requests[0], lambda outcome: ends.put((requests[1:], outcome)))

    began = perf_counter()
    for requests in clients:
        send(requests)
    for _ in range(sum(map(len, clients))):
        rest, outcome = ends.get()
        if isinstance(outcome, BaseException):
            raise outcome
        if rest:
            send(rest)
    return perf_counter() - began


def _tokens(scheduler: Scheduler, chance: random.Random, count: int) -> list[int]:
    return chance.choices(range(scheduler.engine.vocabulary), k=count)


def measure_traffic(scheduler: Scheduler, clients: int, shape: Traffic) -> dict[str, float]:
    chance = random.Random(0)

    def request() -> _Timed:
        return _Timed(_tokens(scheduler, chance, chance.randint(*shape.prompts)), chance.randint(*shape.answers))

    scripts = [[request() for _ in range(shape.requests)] for _ in range(clients)]
    _run(scheduler, [[_Timed(request().prompt, 2)] for _ in range(clients)])
    launches, set_asides = scheduler.launches, scheduler.set_asides
    seconds, requests = _run(scheduler, scripts), [each for script in scripts for each in script]
    new_tokens, waits = sum(len(each.tokens) for each in requests), [each.first - each.sent for each in requests]
    paces = [(each.last - each.first) / (len(each.tokens) - 1) for each in requests]
    return {
        "clients": clients,
        "requests": len(requests),
        "prompt_tokens": sum(len(each.prompt) for each in requests),
        "new_tokens": new_tokens,
        "seconds": seconds,
        "tokens_per_s": new_tokens / seconds,
        "first_token_median_ms": 1e3 * statistics.median(waits),
        "first_token_p99_ms": 1e3 * float(np.percentile(waits, 99)),
        "ms_per_token": 1e3 * statistics.median(paces),
        "launches": scheduler.launches - launches,
        "set_asides": scheduler.set_asides - set_asides,
    }


def measure_first_tokens(scheduler: Scheduler, shape: FirstTokens) -> dict[str, dict[str, float]]:
    """By the prompt's length, and for "next turn". Each run has a new prompt, so only a next turn reuses any."""
    chance = random.Random(0)

    def answered(prompt: list[int], wanted: int) -> _Timed:
        _run(scheduler, [[request := _Timed(prompt, wanted)]])
        return request

    def next_turn(length: int, answer: int, more: int) -> list[int]:
        first = answered(_tokens(scheduler, chance, length), answer)
        return [*first.prompt, *first.tokens, *_tokens(scheduler, chance, more)]

    runs = {
        str(length): [answered(_tokens(scheduler, chance, length), 1) for _ in range(1 + RUNS)]
        for length in shape.prompts
    }
    if shape.turn:
        runs["next turn"] = [answered(next_turn(*shape.turn), 1) for _ in range(1 + RUNS)]
    return {
        name: {"ms": 1e3 * statistics.median(each.first - each.sent for each in timed), "reused": timed[-1].reused}
        for name, (_, *timed) in runs.items()
    }
