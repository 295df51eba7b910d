"""Turns a call that reports to a listener into an iterator, by running it in a thread."""

import atexit
import queue
import threading
from collections.abc import Callable, Generator

from mpk.runtime.decoding import Listener


def tokens_from(request: Callable[[Listener], object]) -> Generator[int, None, None]:
    """The first row's tokens as they are made. Closing the iterator cancels the request.

    The request never waits for the reader, so an iterator left half read holds up no other request for good.
    """
    arrivals: queue.SimpleQueue[int | BaseException | None] = queue.SimpleQueue()
    cancelled, ended = threading.Event(), threading.Event()
    sent = 0

    def listen(made: list[list[int]]) -> bool:
        nonlocal sent
        for token in made[0][sent:]:
            arrivals.put(token)
        sent = len(made[0])
        return not cancelled.is_set()

    def run() -> None:
        try:
            request(listen)
        except BaseException as error:
            arrivals.put(error)
        finally:
            atexit.unregister(stop)
            arrivals.put(None)
            ended.set()

    def stop() -> None:
        cancelled.set()
        ended.wait()

    atexit.register(stop)  # a thread that is inside torch when Python ends aborts the process
    threading.Thread(target=run, name="mpk-stream", daemon=True).start()
    try:
        while (arrival := arrivals.get()) is not None:
            if isinstance(arrival, BaseException):
                raise arrival
            yield arrival
    finally:
        # No waiting here: the garbage collector may run this in a thread that the request is waiting for.
        cancelled.set()
