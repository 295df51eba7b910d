"""The one thread that uses the engine. A round is: admit, choose a step's rows, launch.

The GPU rests between launches, so all else waits until the next one runs: text, hashing pages, and retiring.
"""

import itertools
import math
import queue
import threading
from bisect import insort
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from time import perf_counter

from mpk.common.errors import Error
from mpk.dialects.worker import BLOCK_POSITIONS
from mpk.engine.batching.backoff import Backoff
from mpk.engine.batching.cache import Cache
from mpk.engine.batching.launch import Launch
from mpk.engine.batching.prompts import Piece, Prompts
from mpk.engine.batching.request import Request, Turn, Update
from mpk.engine.batching.round_robin import RoundRobin
from mpk.engine.batching.rules import RuleMaker
from mpk.engine.engine import Engine
from mpk.runtime.interpret.decoding import Segment
from mpk.runtime.interpret.processing import UNPROCESSED
from mpk.runtime.launch import devices
from mpk.runtime.state.page_table import pages_for

CLOSED = "this LLM is closed; make a new one"
LAUNCH_SECONDS = 0.1
"""Other work on the GPU waits for a launch to end."""
OVERRUN = 1.25
"""A launch whose steps are slower than the last one's is cancelled at this multiple of its time."""
MAX_STEPS = 1024

_AGE = attrgetter("number")


class Scheduler:
    """Other threads may call its public methods and read its sizes. Pages are dealt out only between launches.

    The oldest active request is never set aside, and nothing new is admitted while any is, so none starves. None
    thrashes: to come back, a request needs more pages than it freed, and so waits until another leaves.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.cache = Cache(engine)
        self.pool = self.cache.pool
        self.waiting = RoundRobin()
        self.active: list[Request] = []
        """Those that hold pages, oldest first."""
        self.aside: list[Request] = []
        """Those that have given up their pages, oldest first."""
        self.launches = self.set_asides = 0
        self.closed = False
        self._decoding: list[Request] = []
        self._riding = Prompts(engine.segment_sizes)
        self._apart = RoundRobin()
        """Prompts whose next piece cannot share a step: torch prefills it, it is scored, or it has its own RoPE."""
        self._twins: list[Request] = []
        """Those that wait for another of their submission to write the same prompt."""
        self._behind: dict[Request, int] = {}
        """Those that have advanced since `_catch_up`, with the positions that finished steps have written."""
        self._cut: list[Request] = []
        """Those among them that have written pieces of prompts."""
        self._free_slots = list(reversed(range(engine.rows)))
        self._backoff = Backoff(engine.draft_width, engine.has_head)
        self._updating = 0.0
        """The seconds that the drafter has taken to catch up, since the last launch with drafts."""
        self._numbers = itertools.count()
        self._steps = 1
        """How many fit into a launch, by the time that the last one took."""
        # A SimpleQueue and no lock: the garbage collector may cancel or close on any thread, at any point.
        self._inbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mpk-scheduler", daemon=True)
        self._thread.start()

    def submit(self, request: Request, report: Callable[[Update], object]) -> None:
        request.report = report
        if not request.wanted and (request.prompt_logprobs is None or request.length == 1):
            report(request.completion())
            return
        if pages_for(positions := max(request.positions, request.length)) > self.pool.size:
            raise Error(
                f"the request needs {positions} tokens of KV cache, but there are only "
                f"{self.pool.size * BLOCK_POSITIONS}; shorten it"
            )
        if request.processing != UNPROCESSED or request.matcher or request.logprobs is not None:
            settings = request.processing, request.matcher, request.logprobs
            request.rules = RuleMaker(*settings, request.length, request.stop_tokens, self.engine.vocabulary)
            request.masks_first = bool(request.matcher) and not self.engine.waits_for_masks
        self._start_over(request)
        self._inbox.put(request)
        if self.closed:  # only now: the thread may have emptied its inbox for the last time
            raise Error(CLOSED)
        if not self._thread.is_alive():
            raise Error("an LLM does not survive a fork; make it in the process that uses it")

    def cancel(self, request: Request) -> None:
        """Harmless if the request has ended or was never submitted."""
        if not request.over:
            request.cancelled = True
            self._inbox.put(request)

    def close(self) -> None:
        """Ends every request with an error, and frees the engine's memory."""
        self.closed = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            if self._thread.is_alive():
                self._ended.wait()
            self.engine.release()

    def _run(self) -> None:
        try:
            with self.engine.in_use():
                while not self.closed:
                    self._read_inbox(wait=not (self.active or self.aside or self.waiting))
                    try:
                        with devices.out_of_memory_as_error():
                            self._round()
                    except BaseException as error:
                        self._behind, self._cut = {}, []
                        self.cache.abandon_launch()
                        for request in self.active.copy():
                            self._end(request, error)
            self._read_inbox()
            for request in [*self.active, *self.aside, *self.waiting]:
                request.report(Error(CLOSED))
        finally:
            self.closed = True
            self._ended.set()

    def _round(self) -> None:
        for request in self._entering():
            self._admit(request)
        if self._apart:
            self._catch_up()
        if self._apart:
            self._prefill(self._apart.pop())
            self._read_inbox()
        for request in self._twins.copy():
            self._follow_twin(request)
        if self._riding and self.cache.lacks_wide_step:
            self._catch_up()
        running = self._ready_to_step()
        pieces = self._riding.take(len(running), self._prepare_piece) if self._riding else []
        if running or pieces:
            self._launch(running, pieces)
        elif self._riding:
            self._make_room()
        # The CPU's steps run on this thread, so nothing would be gained by waiting for the next.
        if not (running or pieces) or self.engine.device == "cpu":
            self._catch_up()

    def _read_inbox(self, wait: bool = False) -> None:
        while wait or not self._inbox.empty():
            request, wait = self._inbox.get(), False
            if request and request.cancelled:
                self.waiting.discard(request)
            elif request:
                self.waiting.add(request)

    def _start_over(self, request: Request) -> None:
        request.known, request.written = [*request.prompt, *request.tokens], 0
        request.pass_length = request.length
        request.scoring = request.prompt_logprobs is not None and not request.tokens and request.length > 1
        request.lease, rope = self.cache.lease(request), self.engine.rope
        request.reach = int(min(request.positions, rope.switch if request.length <= rope.switch else math.inf))

    def _entering(self) -> Iterator[Request]:
        """Those that there is room for, if each is admitted in turn. Nothing passes one that waits for pages."""
        while self._free_slots and (request := next(iter(self.aside or self.waiting), None)):
            if self.active and isinstance(request, Turn) and request.alone:
                return
            if not self.cache.has_room(request, self.active):
                return
            yield request

    def _admit(self, request: Request) -> None:
        if self.aside:
            del self.aside[0]
        else:
            self.waiting.pop().number = next(self._numbers)
        insort(self.active, request, key=_AGE)
        request.slot, request.followed = self._free_slots.pop(), 0
        self.cache.enter(request, self._cut)
        if isinstance(request, Turn):
            self._lend(request)
        elif self._twin_of(request):
            self._twins.append(request)
        else:
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        apart = self.cache.by_torch or request.scoring
        if request.unwritten <= 1:
            self._decoding.append(request)
        elif apart or request.written < self.engine.rope_rows.own_positions(request.pass_length):
            self._apart.add(request)
        else:
            self._riding.add(request)

    def _twin_of(self, request: Request) -> Request | None:
        """An older request of its submission that writes, or has written, pages that this one lacks."""
        unshared = 1 if self.cache.by_torch else BLOCK_POSITIONS
        if request.interrupted or request.scoring or request.unwritten <= unshared:
            return None
        for other in itertools.takewhile(lambda each: each is not request, self.active):
            alike = other.submission is request.submission and other.lease.scope == request.lease.scope
            if alike and other.known == request.known and not (other.scoring or other.over or other in self._twins):
                return other
        return None

    def _follow_twin(self, request: Request) -> None:
        """torch's bits depend on where its chunks end, so it takes all of its twin's pages, and a copy of the last."""
        twin = self._twin_of(request)
        if twin and twin.unwritten > 1:
            return
        self._twins.remove(request)
        if twin and self.cache.by_torch and self.cache.can_copy(twin):
            self.cache.copy(twin, request)
        else:
            self.cache.reuse(request, self._cut)
        self._enqueue(request)

    def _lend(self, turn: Turn) -> None:
        self._catch_up()
        if turn in self.active:  # unless it was cancelled
            self.cache.lend(turn)
            turn.report(turn.completion())
            turn.returned.wait()
            self._leave(turn)

    def _prepare_piece(self, request: Request, rows: int) -> int:
        """How many of the rows it takes, which are fewer if the windows' pages are short."""
        self.cache.reuse(request, self._cut)
        stop = min(request.written + rows, len(request.known))
        return self.cache.slide_towards(request, stop) - request.written

    def _cover(self, request: Request, stop: int) -> bool:
        """Gets it the pages to write up to there. False if it had to give way itself, or has ended."""
        while request in self.active and not self.pool.grow({request.lease: stop}):
            self._make_room()
        return request in self.active

    def _make_room(self) -> None:
        if not self._catch_up():
            self._set_aside_youngest()

    def _prefill(self, request: Request) -> None:
        """One piece in a launch of its own. Prompts take turns, and the others make a token in between."""
        if request.scoring:
            return self._score(request)
        self.cache.reuse(request, self._cut)
        start = request.written
        if self.cache.by_torch:
            stop = min(start + self.engine.prefiller.chunk, len(request.known) - 1)
        else:
            own = self.engine.rope_rows.own_positions(request.pass_length)
            stop = min(start + self._riding.rows_for(0, own - start), own)
        if start < stop:
            if not self._cover(request, stop):
                return None
            planned = self.cache.plan_snapshots({request: range(start, stop)})
            self.cache.set_tables(self.active, {} if self.cache.by_torch else planned)
            size = 0 if self.cache.by_torch else self.engine.size_for(stop - start)
            piece, began = Segment(request.slot, start, request.known[start:stop]), perf_counter()
            self.engine.prefill(piece, request.pass_length)
            if size:
                self._riding.note_time(size, (perf_counter() - began) / LAUNCH_SECONDS)
            if planned:
                self.cache.settle_prefill(request, planned[request], stop)
            request.written = stop
            self.pool.share(request.lease, stop)
        self._enqueue(request)

    def _score(self, request: Request) -> None:
        """A piece of its prompt, unless the kernel for that is still being built. The others go on meanwhile."""
        assert request.prompt_logprobs is not None
        busy = self._decoding or self._riding or not all(each.scoring for each in self._apart)
        try:
            rows = self.engine.scoring_rows(0 if busy else LAUNCH_SECONDS)
        except Error as error:
            return self._end(request, error)
        start, stop = request.written, min(request.written + rows, len(request.prompt) - 1)
        if start < stop:
            if not self._cover(request, stop):
                return None
            self.cache.set_tables(self.active)
            piece, targets = (
                Segment(request.slot, start, request.prompt[start:stop]),
                request.prompt[start + 1 : stop + 1],
            )
            scores = self.engine.score(piece, targets, request.prompt_logprobs, request.pass_length)
            request.prompt_scores[start:stop], request.written = scores, stop
            self.pool.share(request.lease, stop)
        if request.unwritten == 1:
            request.scoring = self.cache.by_torch  # if torch has to start over, it must take the same pieces
            request.finish_reason = None if request.wanted else request.at_limit
        self._enqueue(request)

    def _ready_to_step(self) -> list[Request]:
        """The decoding requests, each with the pages for one step. The youngest give way where those are lacking."""
        while True:
            running = [each for each in self._decoding if each.written < each.reach and not each.over]
            if self.pool.grow({each.lease: each.written + 1 for each in running if not each.written % BLOCK_POSITIONS}):
                return running
            self._make_room()

    def _reserve_steps(self, running: list[Request], steps: int) -> list[int]:
        """How many each gets in one launch, which are fewer if pages are short."""
        while True:
            ends = {request: min(request.written + steps, request.reach) for request in running}
            if self.pool.grow({request.lease: end for request, end in ends.items()}):
                return [end - request.written for request, end in ends.items()]
            steps //= 2

    def _set_aside_youngest(self) -> None:
        self.cache.save(request := self.active[-1])
        self.set_asides += 1
        self._put_aside(request)

    def _put_aside(self, request: Request) -> None:
        self._leave(request)
        request.interrupted = True
        insort(self.aside, request, key=_AGE)

    def _launch(self, running: list[Request], pieces: list[Piece]) -> None:
        """One step if any prompt waits. Otherwise the kernel loops, until a request leaves or another can join."""
        segments, cut = [], []
        spans = {request: range(request.written, request.written + count) for request, count in pieces}
        for request, count in pieces:
            if count == request.unwritten:
                running.append(request)
            if tokens := request.known[request.written : min(request.written + count, len(request.known) - 1)]:
                segments.append(Segment(request.slot, request.written, tokens))
                request.written += len(tokens)
                cut.append(request)
            if request.unwritten == 1:
                self._decoding.append(request)
        loops = not (pieces or self._apart or self._riding or any(each.masks_first for each in running))
        batch = self.engine.drafting_batch(len(running)) if loops else 0
        most = max(self._steps, self.engine.draft_width if batch else 1)
        drafted = batch and self._backoff.draft_for(batch, most)
        if drafted and not self._update_drafter(running):
            drafted, most = 0, 1
        steps = self._reserve_steps(running, drafted or most) if loops else itertools.repeat(1)
        rows = [each.row(count, bool(drafted)) for each, count in zip(running, steps, strict=False)]
        # The kernel has one list of stop tokens for all rows. The others end here on the host.
        stop_tokens = sorted(frozenset.intersection(*{each.stop_tokens for each in running})) if loops else []
        size = self.engine.size_for(len(rows) + sum(len(each.tokens) for each in segments)) if segments else 0
        if self.pool.snapshots and not self.cache.by_torch:
            stepping = zip(running, rows, strict=True)
            spans = {request: range(row.position, row.position + row.wanted) for request, row in stepping} | spans
        # A draft that is rolled back may have spoilt one entry, so a second holds the page before.
        planned = self.cache.plan_snapshots(spans, 1 + bool(drafted) if loops else 0)
        leases = {request: request.lease for request in planned}
        self.cache.set_tables(self.active, planned)
        self.launches += 1
        launch = Launch(running, max(steps) if loops else 1, perf_counter(), self.engine)
        made = self.engine.decode(rows, stop_tokens, partial(self._goes_on, launch), segments)
        share = (perf_counter() - launch.began) / LAUNCH_SECONDS
        launch.take(made)
        if leases:
            # Drafts run beyond the tokens that were made, and so does a step whose mask comes too late.
            beyond, stepped = self.engine.draft_width - 1 if drafted else 0, zip(running, rows, made, strict=False)
            ends = {each: row.position + len(new) + beyond + bool(each.matcher) for each, row, new in stepped}
            for request, lease in leases.items():
                final = min(request.written, request.length - 1) if lease is request.lease else 0
                self.cache.settle(request, lease, final, ends.get(request, 0) if loops else spans[request].stop)
        for request, taken in zip(running, launch.taken, strict=False):
            if request.matcher:  # with no token, its mask was too late
                request.masks_first = not (taken and self.engine.waits_for_masks)
        if batch:
            self._backoff.note(
                batch, bool(drafted), sum(launch.taken) / len(running), share * LAUNCH_SECONDS, self._updating
            )
        if drafted:
            self._updating = 0.0
            for request in running:
                request.followed = request.written
        self._behind |= {request: request.written for request in running + cut}
        self._cut = [request for request in cut if request.lease.pages]
        if segments:
            self._riding.note_time(size, share)
        else:
            self._steps = min(max(int(max(launch.taken) / share), 1), MAX_STEPS)
        for request in running if launch.steps > 1 else ():  # the pages that it has not reached
            if len(request.lease.pages) > pages_for(request.length):
                self.pool.resize(request.lease, request.length)

    def _update_drafter(self, running: list[Request]) -> bool:
        """Shows it the tokens that it has not seen. False if that takes too long for one turn."""
        if not (follower := self.engine.follower):
            return True
        began = perf_counter()
        self.cache.set_tables(self.active)
        for request in running:
            while request.followed < request.written and perf_counter() - began < LAUNCH_SECONDS:
                request.followed = follower.take(
                    request.slot, range(request.followed, request.written), request.token_at
                )
        self._updating += perf_counter() - began
        return all(request.followed >= request.written for request in running)

    def _goes_on(self, launch: Launch, made: list[list[int]]) -> bool:
        """The listener of a launch. Once that is about to end, its tokens are left for the next one's."""
        ending = launch.stops or max(map(len, made), default=launch.steps) == launch.steps
        if ending and launch.heard:
            return False
        news, launch.heard = not launch.heard, True
        if not ending and list(map(len, made)) != launch.taken:
            launch.take(made)
            self._behind |= {request: request.written for request in launch.running}
            news = True
        if news or not self._inbox.empty():
            self._read_inbox()
            launch.stops |= any(request.written == request.reach for request in launch.running)
            self._catch_up()
            launch.stops |= any(request.over for request in launch.running) or any(self._entering())
        launch.stops |= self.closed or perf_counter() - launch.began > OVERRUN * LAUNCH_SECONDS
        return not launch.stops

    def _catch_up(self) -> bool:
        """Reports text, shares full pages and retires. Says whether that may have freed any pages."""
        behind, self._behind, self._cut = self._behind, {}, []
        for request, written in behind.items():
            request.tell()
            if request.lease.pages:
                self.cache.share(request, min(written, request.length - 1))
        holders = len(self.active)
        for request in [request for request in self.active if request.over]:
            self._end(request, request.outcome())
        for request in [request for request in self.active if request.written == request.reach]:
            self._put_aside(request)
            self._start_over(request)
        for request in [request for request in self.aside if request.over]:
            self.aside.remove(request)
            self.cache.restore(request, False)
        return bool(behind) or len(self.active) < holders

    def _end(self, request: Request, outcome: Update) -> None:
        self._leave(request)
        if not request.cancelled:
            request.report(outcome)

    def _leave(self, request: Request) -> None:
        self.pool.release(request.lease)
        self.active.remove(request)
        self._free_slots.append(request.slot)
        self._riding.discard(request)
        self._apart.discard(request)
        for requests in (self._decoding, self._twins):
            if request in requests:
                requests.remove(request)
