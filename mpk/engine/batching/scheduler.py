"""The one thread that uses the engine. A round is: admit, prefill one chunk, launch, retire."""

import math
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable

from mpk.common.errors import Error
from mpk.dialects.worker import BLOCK_POSITIONS
from mpk.engine.batching.pages import PagePool
from mpk.engine.batching.request import Request, Turn, Update
from mpk.engine.engine import Engine
from mpk.runtime.interpret.decoding import Row
from mpk.runtime.launch import devices

CLOSED = "this LLM is closed; make a new one"
STEPS_BETWEEN_CHUNKS = 1


class Scheduler:
    """Other threads may call its public methods and read its sizes. Pages change hands only between launches."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.pool = PagePool(engine.pool, engine.prefiller.chunk)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.active: list[Request] = []
        """Those that hold pages."""
        self.launches = 0
        self.closed = False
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
        self._start_over(request)
        if request.lease.page_count > self.pool.size:
            raise Error(
                f"the request needs {len(request.prompt) - 1 + request.wanted} tokens of KV cache, but there are only "
                f"{self.pool.size * BLOCK_POSITIONS}; shorten it"
            )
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
                    self._read_inbox(wait=not self.active and not self.waiting)
                    try:
                        with devices.out_of_memory_as_error():
                            self._round()
                    except BaseException as error:
                        for request in self.active.copy():
                            self._end(request, error)
            self._read_inbox()
            for request in [*self.active, *self.waiting]:
                request.report(Error(CLOSED))
        finally:
            self.closed = True
            self._ended.set()

    def _round(self) -> None:
        self._retire()
        while self._has_room():
            request, _ = self.waiting.popitem(last=False)
            self.pool.reserve(request.lease)
            self.active.append(request)
            if isinstance(request, Turn):
                self._lend(request)
        if unready := next((request for request in self.active if not request.decoding), None):
            self._prefill(unready)
        self._read_inbox()
        if running := [request for request in self.active if request.decoding and not request.over]:
            self._launch(running)
        self._retire()

    def _read_inbox(self, wait: bool = False) -> None:
        while wait or not self._inbox.empty():
            request, wait = self._inbox.get(), False
            if request and request.cancelled:
                self.waiting.pop(request, None)
            elif request:
                self.waiting[request] = None

    def _start_over(self, request: Request) -> None:
        request.known, request.prefilled = [*request.prompt, *request.tokens], 0
        shared = [] if isinstance(request, Turn) else request.known[:-1]
        scope = f"{self.engine.rope.regime(request.length)} {request.scope}"
        request.lease = self.pool.lease(shared, len(request.prompt) - 1 + request.wanted, scope)

    def _steps_to_switch(self, request: Request) -> int:
        """How many more tokens its cache is good for. LongRoPE turns all keys anew once a sequence is long."""
        switch = self.engine.rope.switch
        return int(min(switch + 1 - request.length if len(request.known) <= switch else math.inf, self.engine.context))

    def _has_room(self) -> bool:
        """First come, first served: nothing passes a request that waits for pages, so it cannot starve."""
        first = next(iter(self.waiting), None)
        return first is not None and len(self.active) < self.engine.rows and self.pool.fits(first.lease)

    def _lend(self, turn: Turn) -> None:
        self.engine.set_page_table([turn.lease.pages])
        turn.report(turn.completion())
        turn.returned.wait()
        self.active.remove(turn)
        self.pool.release(turn.lease)

    def _prefill(self, request: Request) -> None:
        lease, chunk = request.lease, self.pool.chunk
        self.pool.reuse(lease)
        start = lease.shared * chunk
        request.reused += 0 if request.tokens else start - request.prefilled
        request.prefilled = min(start + chunk, len(request.known) - 1)
        if tokens := request.known[start : request.prefilled]:
            self.engine.set_page_table([lease.pages])
            self.engine.prefill(tokens, start, len(request.known))
        if len(tokens) == chunk:
            self.pool.share(lease)
        # Prompts take turns, so a short one does not wait for the whole of a long one.
        self.active.remove(request)
        self.active.append(request)

    def _launch(self, running: list[Request]) -> None:
        prompts_wait = not all(request.decoding for request in self.active)
        steps = STEPS_BETWEEN_CHUNKS if prompts_wait else self.engine.context
        rows = [
            Row(
                (request.tokens or request.prompt)[-1],
                request.length - 1,
                slot,
                min(request.wanted - len(request.tokens), steps, self._steps_to_switch(request)),
                request.sampling,
            )
            for slot, request in enumerate(running)
        ]
        before = [len(request.tokens) for request in running]

        def goes_on(made: list[list[int]]) -> bool:
            for request, had, tokens in zip(running, before, made, strict=False):
                if len(tokens) > (seen := len(request.tokens) - had):
                    request.add(tokens[seen:])
            self._read_inbox()
            ended = any(request.over or not self._steps_to_switch(request) for request in running)
            return not (self.closed or self._has_room() or ended)

        self.engine.set_page_table([request.lease.pages for request in running])
        self.launches += 1
        # The kernel has one list of stop tokens for all rows. The others end here on the host.
        stop_tokens = frozenset.intersection(*(request.stop_tokens for request in running))
        goes_on(self.engine.decode(rows, sorted(stop_tokens), goes_on))

    def _retire(self) -> None:
        for request in [request for request in self.active if request.over]:
            self._end(request, request.completion())
        for request in [request for request in self.active if not self._steps_to_switch(request)]:
            self.pool.release(request.lease)
            self.active.remove(request)
            self._start_over(request)
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)

    def _end(self, request: Request, outcome: Update) -> None:
        self.pool.release(request.lease)
        self.active.remove(request)
        if not request.cancelled:
            request.report(outcome)
