"""The scheduler's choices, on an engine whose every token depends on all that its pages hold."""

import math
import queue
import random
import threading
from contextlib import closing, contextmanager
from copy import copy
from types import SimpleNamespace

import pytest

from mpk.engine.batching import scheduler as scheduling
from mpk.engine.batching.request import Request, together
from mpk.engine.batching.scheduler import Scheduler
from mpk.engine.building.kernels import SEGMENT_SIZES
from mpk.engine.building.memory_budget import CachePlan
from mpk.engine.step_rows import step_rows
from mpk.runtime.state.page_table import Window, pages_for

CHUNK, KEEP = 32, 40
TORCH, KERNEL = (), SEGMENT_SIZES
"""The sizes of the kernels that take prompts, by who prefills."""


class FakeEngine:
    """A position holds a hash of its token and of all before it. torch's also depends on the rest of its chunk."""

    device, draft_width, has_head = "cuda", 1, False
    follower = None

    def __init__(
        self, pages, rows, sizes=TORCH, host_pages=1000, switch=math.inf, step_seconds=0.004, windows=0, snapshots=None
    ):
        """With `windows`, so many pages serve layers that see KEEP positions. With `snapshots`, it has a recurrence."""
        window = Window(pages_for(KEEP - 1), pages_for(max(sizes, default=CHUNK))) if windows else None
        entries = None if snapshots is None else range(rows, rows + snapshots)
        self.plan = CachePlan(0, range(pages), window, range(windows), entries)
        self.windowed, self.entries = [[None] * 16 for _ in range(windows)], [None] * (rows + (snapshots or 0))
        self.pool, self.rows, self.host_pages, self.step_seconds = range(pages), rows, host_pages, step_seconds
        self.segment_sizes = sizes
        self.prefiller = SimpleNamespace(chunk=CHUNK)
        self.rope = SimpleNamespace(switch=switch, regime=lambda length: int(length > switch))
        self.rope_rows = SimpleNamespace(own_positions=lambda length: switch if length > switch else 0)
        self.row_seconds, self.wrong = 0, set()
        self.cache, self.saved = [[None] * 16 for _ in self.pool], {}
        self.now, self.launches, self.prefills, self.copies = 0.0, [], [], 0
        self.begin, self.on_step = threading.Event(), lambda: None

    @contextmanager
    def in_use(self):
        assert self.begin.wait(60)
        yield

    def release(self):
        pass

    def set_page_table(self, pages, windows=(), snapshots=()):
        self.table = [list(own) for own in pages]
        self.window_table, self.snapshot_table = (
            {(slot, page): entry for slot, run in enumerate(runs) for page, entry in enumerate(run.entries, run.first)}
            for runs in (windows, snapshots)
        )
        if self.plan.snapshots:
            assert self.wrong.isdisjoint(self.entries[entry] for entry in self.scheduler.pool.snapshots._shared)

    def parts(self, held):
        return (self.cache, held.pages), (self.windowed, held.window), (self.entries, [held.entry])

    def copy_held(self, source, target):
        self.save_held(None, source)
        self.restore_held(None, target)

    def save_held(self, name, held):
        self.saved[name] = [[copy(memory[place]) for place in places] for memory, places in self.parts(held)]
        self.copies += name is not None
        assert name is None or sum(len(pages) for pages, *_ in self.saved.values()) <= self.host_pages

    def restore_held(self, name, held):
        for (memory, places), saved in zip(self.parts(held) if held else (), self.saved.pop(name), strict=False):
            for place, contents in zip(places, saved[len(saved) - len(places) :], strict=True):
                memory[place] = contents

    def write(self, slot, position, *inputs):
        pages, (page, line) = self.table[slot], divmod(position, 16)
        past = [entry for page in pages[: page + 1] for entry in self.cache[page]][:position]
        if self.plan.window:
            seen = range(max(position - KEEP + 1, 0), position)
            past += [self.windowed[self.window_table[slot, at // 16]][at % 16] for at in seen]
        if self.plan.snapshots is not None and position:
            past.append(self.entries[slot])
        assert None not in past
        self.cache[pages[page]][line] = entry = hash((*past, *inputs))
        if self.plan.window:
            self.windowed[self.window_table[slot, page]][line] = entry
        self.entries[slot] = entry
        if line == 15 and self.snapshot_table.get((slot, page), -1) >= 0:
            self.entries[self.snapshot_table[slot, page]] = entry
        return entry

    def write_wrong_drafts(self, row, position):
        """They are rolled back, but for any snapshot."""
        kept = self.entries[row.slot]
        for at in range(position, min(position + self.draft_width - 1, row.position + row.wanted)):
            self.wrong.add(self.write(row.slot, at, "wrong"))
        self.entries[row.slot] = kept

    def drafting_batch(self, rows):
        return self.rows * (self.draft_width > 1)

    def steps_so_far(self, made):
        return list(map(len, made))

    def size_for(self, rows):
        return next(size for size in self.segment_sizes if size >= rows)

    def prefill(self, piece, length):
        self.prefills.append(piece.tokens)
        for position, token in enumerate(piece.tokens, piece.position):
            self.write(
                piece.slot, position, token, self.rope.regime(length), *(() if self.segment_sizes else piece.tokens)
            )

    def decode(self, rows, stop_tokens, listener, segments):
        made, width = [[] for _ in rows], len(rows) + sum(len(segment.tokens) for segment in segments)
        pages = sum(map(len, self.table))
        self.launches.append(SimpleNamespace(rows=rows, made=made, pages=pages, segments=segments, width=width))
        self.launches[-1].distinct_pages = len({page for row in rows for page in self.table[row.slot]})
        assert len(rows) <= self.rows and not (segments and any(row.wanted != 1 for row in rows))
        listener(made)  # the host runs ahead of a GPU
        self.now += self.row_seconds * width
        for slot, start, tokens in segments:
            for position, token in enumerate(tokens, start):
                self.write(slot, position, token, self.rope.regime(position + 1))
        for step in range(max((row.wanted for row in rows), default=1)):
            for row, tokens in zip(rows, made, strict=True):
                if step < row.wanted:
                    position, token = row.position + step, (tokens or [row.token])[-1]
                    tokens.append(self.write(row.slot, position, token, self.rope.regime(position + 1)) % 1000)
                    if row.history is not None:
                        self.write_wrong_drafts(row, position + 1)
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
        assert (scheduler.pool.available, scheduler.cache.host_pages, engine.saved) == (len(engine.pool), 0, {})
        assert all(pool.available == pool.size for pool in (scheduler.pool.windows, scheduler.pool.snapshots) if pool)
        return scheduler, list(order)

    return serve


def alone(serve, request, **options):
    twin = Request(request.prompt, request.wanted, stop_tokens=request.stop_tokens)
    serve(FakeEngine(1000, 1, **options), [twin])
    return twin.tokens


def crowd(seed, count=80):
    chance = random.Random(seed)
    prefixes = [[], [1] * 40, [1] * 70, [2] * 33]
    return [
        Request(chance.choice(prefixes) + [chance.randrange(2)] * chance.randint(1, 20), chance.randint(1, 150))
        for _ in range(count)
    ]


@pytest.mark.parametrize("switch", [math.inf, 80])
@pytest.mark.parametrize(("sizes", "host_pages"), [(TORCH, 0), (TORCH, 8), (TORCH, 1000), (KERNEL, 0)])
def test_requests_that_are_set_aside_get_the_same_tokens(serve, sizes, switch, host_pages):
    requests, engine = crowd(host_pages), FakeEngine(20, 8, sizes, host_pages, switch)
    scheduler, _ = serve(engine, requests)
    assert [each.tokens for each in requests] == [alone(serve, each, sizes=sizes, switch=switch) for each in requests]
    assert scheduler.set_asides > 5 and any(request.reused for request in requests)
    assert all(request.reused < len(request.prompt) for request in requests)
    assert engine.copies == {0: 0, 1000: scheduler.set_asides}.get(host_pages, engine.copies)


NARROW = (32, 64)
MIXES = {"windows": {"windows": 21}, "recurrence": {"snapshots": 9}, "both": {"windows": 20, "snapshots": 2}}


def plentiful(mix):
    return {name: {"windows": 1000, "snapshots": 0}[name] for name in mix}


@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
@pytest.mark.parametrize(
    ("sizes", "host_pages", "switch", "width"),
    [(TORCH, 0, math.inf, 1), (TORCH, 1000, 80, 4), (NARROW, 0, math.inf, 1), (NARROW, 0, 80, 20)],
)
def test_windows_and_snapshots_that_are_short_change_no_token(serve, mix, sizes, host_pages, switch, width):
    requests, engine, chance = crowd(width, 30), FakeEngine(22, 6, sizes, host_pages, switch, **mix), random.Random(0)
    requests += [Request([*each.prompt, *[5] * 130], 20) for each in requests[:4]]
    requests += together([Request([1] * 108, 40) for _ in range(8)])
    for request in requests[::3]:  # the kernel runs on past these
        request.stop_tokens = frozenset(range(20))
    options = {"sizes": sizes, "switch": switch, **plentiful(mix)}
    requests += [Request([*each.prompt, *alone(serve, each, **options), 7], 5) for each in requests[24:30]]
    engine.draft_width, engine.on_step = width, lambda: chance.random() < 0.02 and hang_up(engine, chance)
    scheduler, ended = serve(engine, requests)
    assert [each.tokens for each in ended] == [alone(serve, each, **options) for each in ended]
    assert scheduler.set_asides and any(request.reused for request in requests) and len(ended) > 20


def hang_up(engine, chance):
    """Never the last, whose end the test waits for."""
    if engine.scheduler.waiting and engine.scheduler.active:
        engine.scheduler.cancel(chance.choice(engine.scheduler.active))


@pytest.mark.parametrize("sizes", [TORCH, NARROW])
def test_long_requests_run_together_on_the_pages_of_their_windows(serve, sizes):
    engine, requests = FakeEngine(200, 4, sizes, windows=4 * 5 + 4), [Request([n] * 300, 200) for n in range(4)]
    scheduler, _ = serve(engine, requests)
    assert not scheduler.set_asides and max(len(launch.rows) for launch in engine.launches) == 4


@pytest.mark.parametrize("sizes", [TORCH, NARROW])
def test_answers_whose_windows_part_make_the_youngest_give_way(serve, sizes):
    requests = [Request([1] * 97 + [n], 150) for n in range(8)] + [Request([n] * 200, 9) for n in range(2, 5)]
    scheduler, _ = serve(FakeEngine(200, 11, sizes, windows=24), requests)
    assert scheduler.set_asides
    assert [each.tokens for each in requests] == [alone(serve, each, sizes=sizes, windows=1000) for each in requests]


@pytest.mark.parametrize("mix", [{"windows": 24}, {"snapshots": 8}], ids=str)
@pytest.mark.parametrize("width", [1, 16])
def test_a_chat_goes_on_from_the_end_of_its_answer_or_of_its_prompt(serve, mix, width):
    options = {"sizes": NARROW, **plentiful(mix)}
    first = Request(list(range(210)), 400)
    first.stop_tokens = frozenset([alone(serve, first, **options)[300]])
    answer = alone(serve, first, **options)
    follows, rewrites = Request([*first.prompt, *answer, 7], 3), Request([*first.prompt[:-4], *[7] * 30], 3)
    engine = FakeEngine(100, 1, NARROW, **mix)
    engine.draft_width = width
    serve(engine, [first, follows, rewrites])
    assert len(answer) > 200 and (follows.reused, rewrites.reused) == ((209 + len(answer)) // 16 * 16, 192)
    assert all(each.tokens == alone(serve, each, **options) for each in (follows, rewrites))


@pytest.mark.parametrize("mix", [{"windows": 20}, {"snapshots": 4}], ids=str)
@pytest.mark.parametrize(("sizes", "reused"), [(TORCH, 96), (NARROW, 112)])
def test_a_common_prefix_is_kept_once_a_second_prompt_has_left_it(serve, mix, sizes, reused):
    requests = [Request([1] * 120 + [number] * 400, 2) for number in range(2, 8)]
    serve(FakeEngine(200, 1, sizes, **mix), requests)
    assert [each.reused for each in requests] == [0, 0, *[reused] * 4]
    assert requests[-1].tokens == alone(serve, requests[-1], sizes=sizes, **plentiful(mix))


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


@pytest.mark.parametrize(("sizes", "reused"), [(TORCH, 32), (KERNEL, 96)])
def test_a_next_turn_reuses_what_the_engine_allows(serve, sizes, reused):
    prompt = list(range(50))
    first = Request(prompt, 60)
    second = Request([*prompt, *alone(serve, first, sizes=sizes), 7], 9)
    serve(FakeEngine(20, 1, sizes), [first, second])
    assert second.reused == reused
    assert second.tokens == alone(serve, second, sizes=sizes)


def test_prompts_ride_on_steps_and_a_short_one_passes_a_long_one(serve):
    engine = FakeEngine(1000, 4, KERNEL)
    decoding, long, short = Request([1], 30), Request([2] * 3000, 1), Request([3] * 20, 1)
    assert serve(engine, [decoding, long, short])[1] == [short, long, decoding]
    riding = [launch for launch in engine.launches if launch.segments]
    assert [launch.rows[0].position for launch in riding] == list(range(len(riding)))
    assert all(launch.width in SEGMENT_SIZES for launch in riding[:-1]) and not engine.prefills
    (piece,), last = riding[-1].segments, riding[-1].rows[-1]
    assert (last.slot, last.position) == (piece.slot, piece.position + len(piece.tokens)) == (long.slot, 2999)


def test_many_short_prompts_do_not_starve_a_longer_one(serve):
    many, one = together([Request([number] * 200, 2) for number in range(100)]), Request([999] * 400, 1)
    assert serve(FakeEngine(2000, 128, KERNEL), [*many, one])[1].index(one) < 15


def test_prompts_that_come_together_write_their_common_prefix_once(serve):
    engine, requests = FakeEngine(2000, 8, KERNEL), [Request([1] * 2048 + [number] * 9, 1) for number in range(8)]
    serve(engine, requests)
    assert sum(launch.width for launch in engine.launches) == 2048 + 8 * 9


@pytest.mark.parametrize(("sizes", "written"), [(TORCH, 107), (KERNEL, 108 + 7 * 12)])
def test_answers_to_one_prompt_write_it_once_and_share_its_pages(serve, sizes, written):
    engine, requests = FakeEngine(100, 8, sizes), together([Request(list(range(108)), 3) for _ in range(8)])
    serve(engine, requests)
    riding = sum(len(each.tokens) + 1 for launch in engine.launches for each in launch.segments)
    assert riding + sum(map(len, engine.prefills)) == written
    assert engine.launches[-1].distinct_pages == 6 + len(engine.launches[-1].rows) > 7
    assert [each.tokens for each in requests] == [alone(serve, requests[0], sizes=sizes)] * 8


@pytest.mark.parametrize(("sizes", "host_pages"), [(TORCH, 0), (TORCH, 1000), (KERNEL, 0)])
def test_answers_to_one_prompt_may_be_set_aside_or_lose_the_first(serve, sizes, host_pages):
    engine = FakeEngine(14, 4, sizes, host_pages)
    requests = together([Request(list(range(length)), 90) for length in (60, 49, 20) for _ in range(5)])
    engine.on_step = lambda: engine.scheduler.cancel(requests[0])
    scheduler, _ = serve(engine, requests)
    assert scheduler.set_asides and all(each.tokens == alone(serve, each, sizes=sizes) for each in requests[1:])


def test_slow_steps_get_fewer_rows(serve):
    engine = FakeEngine(1000, 1, KERNEL)
    engine.row_seconds = 0.1 / 300
    serve(engine, [Request([1] * 1792, 1)])
    assert [launch.width for launch in engine.launches] == [1024, 256, 256, 256]


@pytest.mark.parametrize(
    ("decoding", "waiting", "rows"),
    [(0, 2, 32), (0, 129, 256), (0, 600, 512), (0, 1000, 1024), (31, 40, 128), (31, 1500, 512), (127, 9000, 1024)],
)
def test_the_rows_of_a_step(decoding, waiting, rows):
    assert step_rows(SEGMENT_SIZES, decoding, waiting) == rows
    assert step_rows(SEGMENT_SIZES, decoding, waiting, most=1) == (128 if decoding > 64 else 32)


def test_a_failed_step_shares_none_of_its_pages(serve):
    engine, failed, again = FakeEngine(1000, 1, KERNEL), Request([1] * 1500, 2), Request([1] * 1500, 2)
    outcomes, decode = queue.SimpleQueue(), engine.decode

    def fail_second(rows, stop_tokens, listener, segments):
        if len(engine.launches) != 1:
            return decode(rows, stop_tokens, listener, segments)
        engine.launches.append(listener([[] for _ in rows]))
        raise RuntimeError("gave up")

    engine.decode = fail_second
    engine.begin.set()
    with closing(Scheduler(engine)) as scheduler:
        for request in (failed, again):
            scheduler.submit(request, outcomes.put)
        assert isinstance(outcomes.get(timeout=60), RuntimeError)
        assert outcomes.get(timeout=60).token_ids == alone(serve, again, sizes=KERNEL)
    assert again.reused == 1024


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
