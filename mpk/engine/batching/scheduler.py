"""The one thread that uses the engine. A round is: admit, prefill one chunk, launch, retire."""

import itertools
import math
import queue
import threading
from bisect import insort
from collections.abc import Callable, Iterator
from operator import attrgetter
from time import perf_counter

from mpk.common.errors import Error
from mpk.dialects.worker import BLOCK_POSITIONS
from mpk.engine.batching.pages import PagePool, pages_for
from mpk.engine.batching.request import Request, Turn, Update
from mpk.engine.batching.round_robin import RoundRobin
from mpk.engine.engine import Engine
from mpk.runtime.interpret.decoding import Row
from mpk.runtime.launch import devices

CLOSED = "this LLM is closed; make a new one"
STEPS_BETWEEN_CHUNKS = 1
LAUNCH_SECONDS = 0.1
"""Other work on the GPU waits for a launch to end."""
OVERRUN = 1.25
"""A launch whose steps are slower than the last one's is cancelled at this multiple of its time."""
MAX_STEPS = 1024
HEADROOM = BLOCK_POSITIONS
"""A request is admitted only if every running one can still grow by this many tokens."""

_AGE = attrgetter("number")


class Scheduler:
    """Other threads may call its public methods and read its sizes. Pages change hands only between launches.

    The oldest active request is never set aside, and nothing new is admitted while any is, so none starves. None
    thrashes: to come back, a request needs more pages than it freed, and so waits until another leaves.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.pool = PagePool(engine.pool, engine.reuse_unit)
        self.waiting = RoundRobin()
        self.active: list[Request] = []
        """Those that hold pages, oldest first."""
        self.aside: list[Request] = []
        """Those that have given up their pages, oldest first."""
        self.launches = self.set_asides = self.host_pages = 0
        self.closed = False
        self._prefilling = RoundRobin()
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
        if not request.wanted:
            report(request.completion())
            return
        if pages_for(request.positions) > self.pool.size:
            raise Error(
                f"the request needs {request.positions} tokens of KV cache, but there are only "
                f"{self.pool.size * BLOCK_POSITIONS}; shorten it"
            )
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
                        for request in self.active.copy():
                            self._end(request, error)
            self._read_inbox()
            for request in [*self.active, *self.aside, *self.waiting]:
                request.report(Error(CLOSED))
        finally:
            self.closed = True
            self._ended.set()

    def _round(self) -> None:
        self._retire()
        for request in self._entering():
            self._admit(request)
        if self._prefilling:
            self._prefill(self._prefilling.pop())
        self._read_inbox()
        if running := self._ready_to_step():
            self._launch(running)
        self._retire()

    def _read_inbox(self, wait: bool = False) -> None:
        while wait or not self._inbox.empty():
            request, wait = self._inbox.get(), False
            if request and request.cancelled:
                self.waiting.discard(request)
            elif request:
                self.waiting.add(request)

    def _start_over(self, request: Request) -> None:
        request.known, request.written = [*request.prompt, *request.tokens], 0
        shared = [] if isinstance(request, Turn) else request.known[:-1]
        rope = self.engine.rope
        request.lease = self.pool.lease(shared, f"{rope.regime(request.length)} {request.scope}")
        request.reach = int(min(request.positions, rope.switch if request.length <= rope.switch else math.inf))

    def _headroom(self, request: Request) -> int:
        """The pages that it lacks for its next tokens. One that has none takes those for its length as it enters."""
        wanted = pages_for(min(request.length + HEADROOM, request.positions))
        return max(wanted - (len(request.lease.pages) or pages_for(request.length)), 0)

    def _entering(self) -> Iterator[Request]:
        """Those that there is room for, if each is admitted in turn. Nothing passes one that waits for pages."""
        headroom = sum(map(self._headroom, self.active)) if self.aside or self.waiting else 0
        while len(self.active) < self.engine.rows and (request := next(iter(self.aside or self.waiting), None)):
            headroom += self._headroom(request)
            if self.pool.cost(request.lease, request.length) + headroom > self.pool.available:
                return
            yield request

    def _admit(self, request: Request) -> None:
        if self.aside:
            del self.aside[0]
        else:
            self.waiting.pop().number = next(self._numbers)
        insort(self.active, request, key=_AGE)
        self._reuse(request)
        self.pool.resize(request.lease, request.length)
        self._restore(request)
        self.pool.share(request.lease, request.written)
        if isinstance(request, Turn):
            self._lend(request)
        elif not request.decoding:
            self._prefilling.add(request)

    def _lend(self, turn: Turn) -> None:
        self.engine.set_page_table([turn.lease.pages])
        turn.report(turn.completion())
        turn.returned.wait()
        self._leave(turn)

    def _reuse(self, request: Request) -> None:
        self.pool.reuse(request.lease)
        if (gain := request.lease.shared * BLOCK_POSITIONS - request.written) > 0:
            request.written += gain
            request.reused += 0 if request.interrupted else gain

    def _prefill(self, request: Request) -> None:
        self._reuse(request)
        start, known = request.written, request.known
        if tokens := known[start : min(start + self.engine.prefiller.chunk, len(known) - 1)]:
            self.engine.set_page_table([request.lease.pages])
            self.engine.prefill(tokens, start, len(known))
            request.written += len(tokens)
            self.pool.share(request.lease, request.written)
        if not request.decoding:  # prompts take turns, so a short one does not wait for the whole of a long one
            self._prefilling.add(request)

    def _ready_to_step(self) -> list[Request]:
        """The decoding requests, each with the pages for one step. The youngest give way where those are lacking."""
        running: list[Request] = []
        for request in self.active:  # which shrinks only from its end
            if request.decoding and not request.over:
                if request.written == request.lease.positions:
                    while not self.pool.available:
                        self._set_aside_youngest()
                        if not request.lease.pages:
                            return running
                    self.pool.resize(request.lease, request.written + 1)
                running.append(request)
        return running

    def _rows(self, running: list[Request]) -> list[Row]:
        """Each with the pages for its steps, which are fewer if pages are short."""
        steps = STEPS_BETWEEN_CHUNKS if self._prefilling else self._steps
        while True:
            ends = {request: min(request.written + steps, request.reach) for request in running}
            growing = {request.lease: end for request, end in ends.items() if end > request.lease.positions}
            if sum(pages_for(end - lease.positions) for lease, end in growing.items()) <= self.pool.available:
                break
            steps //= 2
        for lease, end in growing.items():
            self.pool.resize(lease, end)
        return [
            Row(request.token_at(request.written), request.written, slot, end - request.written, request.sampling)
            for slot, (request, end) in enumerate(ends.items())
        ]

    def _set_aside_youngest(self) -> None:
        """Past the limit on host memory it keeps no copy. It then repeats its prefill and its steps, bit for bit."""
        request = self.active[-1]
        pages = request.lease.pages[: pages_for(request.written)]
        if pages and self.host_pages + len(pages) <= self.engine.host_pages:
            self.engine.save_pages(request.number, pages)
            request.saved = len(pages)
            self.host_pages += len(pages)
        else:
            request.written = 0
        self.set_asides += 1
        self._put_aside(request)

    def _put_aside(self, request: Request) -> None:
        self._leave(request)
        request.interrupted = True
        insort(self.aside, request, key=_AGE)

    def _restore(self, request: Request) -> None:
        """Into those of its pages that it did not find shared. With no pages, this only drops the copy."""
        if saved := request.saved:
            lease, request.saved = request.lease, 0
            self.host_pages -= saved
            self.engine.restore_pages(request.number, lease.shared, lease.pages[lease.shared : saved])

    def _launch(self, running: list[Request]) -> None:
        rows = self._rows(running)
        self.engine.set_page_table([request.lease.pages for request in running])
        self.launches += 1
        began, stops = perf_counter(), self._must_stop()

        def goes_on(made: list[list[int]]) -> bool:
            nonlocal stops
            for request, row, tokens in zip(running, rows, made, strict=False):
                if len(tokens) > (seen := request.written - row.position):
                    request.add(tokens[seen:])
                    stops |= request.over or request.written == request.reach
            if not self._inbox.empty():
                self._read_inbox()
                stops |= self._must_stop()
            return not (stops or self.closed or perf_counter() - began > OVERRUN * LAUNCH_SECONDS)

        # The kernel has one list of stop tokens for all rows. The others end here on the host.
        stop_tokens = frozenset.intersection(*{request.stop_tokens for request in running})
        made = self.engine.decode(rows, sorted(stop_tokens), goes_on)
        goes_on(made)
        fitting = max(map(len, made)) * LAUNCH_SECONDS / (perf_counter() - began)
        self._steps = min(max(int(fitting), 1), MAX_STEPS)
        for request in running:
            self._settle(request)

    def _must_stop(self) -> bool:
        return any(self._entering()) or any(request.over for request in (*self.active, *self.aside))

    def _settle(self, request: Request) -> None:
        """Gives back the pages that a launch has not reached, and shares those that it has filled."""
        lease = request.lease
        if lease.positions >= request.length + BLOCK_POSITIONS:
            self.pool.resize(lease, request.length)
        if self.engine.shares_generated:
            positions = range(len(lease.keys) * BLOCK_POSITIONS, request.written)
            self.pool.add_keys(lease, [request.token_at(position) for position in positions])
            self.pool.share(lease, request.written)

    def _retire(self) -> None:
        for request in [request for request in self.active if request.over]:
            self._end(request, request.completion())
        for request in [request for request in self.active if request.written == request.reach]:
            self._put_aside(request)
            self._start_over(request)
        for request in [request for request in self.aside if request.over]:
            self.aside.remove(request)
            self._restore(request)

    def _end(self, request: Request, outcome: Update) -> None:
        self._leave(request)
        if not request.cancelled:
            request.report(outcome)

    def _leave(self, request: Request) -> None:
        self.pool.release(request.lease)
        self.active.remove(request)
        self._prefilling.discard(request)
