"""The scheduler's choices, on an engine whose every token depends on all that its pages hold."""

import math
import queue
import random
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from mpk.engine.batching import scheduler as scheduling
from mpk.engine.batching.request import Request, together
from mpk.engine.batching.scheduler import Scheduler

CHUNK = 32


class FakeEngine:
    """A position holds a hash of its token and of all before it. With `by_page`, prefill has decoding's bits."""

    def __init__(self, pages, rows, by_page=False, host_pages=1000, switch=math.inf, step_seconds=0.004):
        self.pool, self.rows, self.host_pages, self.step_seconds = range(pages), rows, host_pages, step_seconds
        self.reuse_unit, self.shares_generated = (16, True) if by_page else (CHUNK, False)
        self.prefiller = SimpleNamespace(chunk=CHUNK)
        self.rope = SimpleNamespace(switch=switch, regime=lambda length: int(length > switch))
        self.cache, self.saved = [[None] * 16 for _ in self.pool], {}
        self.now, self.launches, self.prefills, self.copies = 0.0, [], [], 0
        self.begin, self.on_step = threading.Event(), lambda: None

    @contextmanager
    def in_use(self):
        assert self.begin.wait(60)
        yield

    def release(self):
        pass

    def set_page_table(self, pages):
        self.table = [list(own) for own in pages]

    def save_pages(self, name, pages):
        self.saved[name] = [self.cache[page].copy() for page in pages]
        self.copies += 1
        assert sum(map(len, self.saved.values())) <= self.host_pages

    def restore_pages(self, name, first, pages):
        for page, contents in zip(pages, self.saved.pop(name)[first:], strict=False):
            self.cache[page] = contents

    def write(self, slot, position, *inputs):
        pages = self.table[slot]
        past = [entry for page in pages[: position // 16 + 1] for entry in self.cache[page]][:position]
        assert None not in past
        self.cache[pages[position // 16]][position % 16] = entry = hash((*past, *inputs))
        return entry

    def prefill(self, tokens, start, length):
        self.prefills.append(tokens)
        for position, token in enumerate(tokens, start):
            self.write(0, position, token, self.rope.regime(length), *(() if self.shares_generated else tokens))

    def decode(self, rows, stop_tokens, listener):
        made = [[] for _ in rows]
        self.launches.append(SimpleNamespace(rows=rows, made=made, pages=sum(map(len, self.table))))
        for step in range(max(row.wanted for row in rows)):
            for row, tokens in zip(rows, made, strict=True):
                if step < row.wanted:
                    position, token = row.position + step, (tokens or [row.token])[-1]
                    tokens.append(self.write(row.slot, position, token, self.rope.regime(position + 1)) % 1000)
            self.now += self.step_seconds
            self.on_step()
            if not listener(made):
                break
        return made


@pytest.fixture
def serve(monkeypatch):
    """Queues all requests before the first round, on the engine's clock. Gives the scheduler and the order of ends."""

    def serve(engine, requests):
        monkeypatch.setattr(scheduling, "perf_counter", lambda: engine.now)
        ends, last = queue.SimpleQueue(), Request([1], 1)
        with closing(Scheduler(engine)) as scheduler:
            engine.scheduler = scheduler
            for request in requests:
                scheduler.submit(request, lambda outcome, request=request: ends.put((request, outcome)))
            engine.begin.set()
            order = {}
            while any(request not in order and not request.cancelled for request in requests):
                order.update([ends.get(timeout=60)])
            assert all(outcome.token_ids == request.tokens for request, outcome in order.items())
            scheduler.submit(last, ends.put)
            ends.get(timeout=60)
        engine.launches.pop()
        assert (scheduler.pool.available, scheduler.host_pages, engine.saved) == (len(engine.pool), 0, {})
        return scheduler, list(order)

    return serve


def alone(serve, request, **options):
    twin = Request(request.prompt, request.wanted)
    serve(FakeEngine(100, 1, **options), [twin])
    return twin.tokens


def crowd(seed, count=80):
    chance = random.Random(seed)
    prefixes = [[], [1] * 40, [1] * 70, [2] * 33]
    return [
        Request(chance.choice(prefixes) + [chance.randrange(2)] * chance.randint(1, 20), chance.randint(1, 150))
        for _ in range(count)
    ]


@pytest.mark.parametrize("by_page", [False, True])
@pytest.mark.parametrize("switch", [math.inf, 80])
@pytest.mark.parametrize("host_pages", [0, 8, 1000])
def test_requests_that_are_set_aside_get_the_same_tokens(serve, by_page, switch, host_pages):
    requests, engine = crowd(host_pages), FakeEngine(20, 8, by_page, host_pages, switch)
    scheduler, _ = serve(engine, requests)
    assert [each.tokens for each in requests] == [
        alone(serve, each, by_page=by_page, switch=switch) for each in requests
    ]
    assert scheduler.set_asides > 5 and any(request.reused for request in requests)
    assert all(request.reused < len(request.prompt) for request in requests)
    assert engine.copies == {0: 0, 1000: scheduler.set_asides}.get(host_pages, engine.copies)


def test_the_youngest_gives_way_and_stays_aside_until_another_ends(serve):
    requests = [Request([number], 160) for number in range(4)]
    scheduler, order = serve(FakeEngine(10, 4), requests)
    assert order == requests and [request.interrupted for request in requests] == [False, True, True, True]
    assert scheduler.set_asides <= 3 + 2 + 1


def test_nothing_new_passes_a_request_that_is_set_aside(serve):
    engine, passed = FakeEngine(10, 2), []
    first, second, late = Request([1], 160), Request([2], 160), Request([3], 1)
    engine.on_step = lambda: passed.append(second in engine.scheduler.aside and late in engine.scheduler.active)
    _, order = serve(engine, [first, second, late])
    assert second.interrupted and not any(passed) and order[0] is first


def test_a_request_that_is_cancelled_while_set_aside_leaves_no_copy(serve):
    engine, requests = FakeEngine(10, 2), [Request([1], 160), Request([2], 160)]
    engine.on_step = lambda: [engine.scheduler.cancel(request) for request in engine.scheduler.aside]
    assert serve(engine, requests)[1] == requests[:1] and engine.copies == 1


def test_requests_with_no_limit_take_only_the_pages_that_they_reach(serve):
    engine, requests = FakeEngine(100, 20), [Request([number], 1600) for number in range(20)]
    for request in requests:
        request.stop_tokens = frozenset(range(100))
    scheduler, _ = serve(engine, requests)
    assert len(engine.launches[0].rows) == engine.launches[0].pages == 20 and not scheduler.set_asides


@pytest.mark.parametrize(("by_page", "reused"), [(False, 32), (True, 96)])
def test_a_next_turn_reuses_what_the_engine_allows(serve, by_page, reused):
    prompt = list(range(50))
    first, second = Request(prompt, 60), Request([*prompt, *alone(serve, Request(prompt, 60), by_page=by_page), 7], 9)
    serve(FakeEngine(20, 1, by_page), [first, second])
    assert second.reused == reused and second.tokens == alone(serve, second, by_page=by_page)


def test_one_submission_does_not_starve_another(serve):
    many, one = together([Request([number], 5) for number in range(128)]), Request([1], 5)
    assert serve(FakeEngine(100, 1), [*many, one])[1].index(one) == 1


def test_submissions_take_turns_at_prefill(serve):
    engine = FakeEngine(1000, 128)
    serve(engine, [*together([Request([number] * 40, 2) for number in range(127)]), Request([999] * 40, 2)])
    assert [place for place, tokens in enumerate(engine.prefills) if tokens[0] == 999] == [1, 3]


@pytest.mark.parametrize(("step_seconds", "steps"), [(0.0005, 200), (0.0049, 20), (0.3, 1)])
def test_a_launch_is_given_the_steps_that_fit_its_time(serve, step_seconds, steps):
    engine = FakeEngine(100, 1, step_seconds=step_seconds * 0.9999)
    serve(engine, [Request([1], 1 + 3 * steps)])
    assert [launch.rows[0].wanted for launch in engine.launches] == [1, steps, steps, steps]


def test_a_launch_whose_steps_slow_down_is_cut_short(serve):
    engine, request = FakeEngine(100, 1, step_seconds=0.001), Request([1], 30)
    engine.on_step = lambda: setattr(engine, "step_seconds", 0.03)
    serve(engine, [request])
    assert [len(launch.made[0]) for launch in engine.launches[:4]] == [1, 5, 3, 3]
    assert request.tokens == alone(serve, request)
