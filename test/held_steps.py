"""Holds up the CPU's decode steps, so that a test can act while a request runs."""

import threading

from mpk.runtime.interpret.decoding import InterpretedDecoder


def held_steps(monkeypatch, first):
    """A fixture's body. It counts steps, and from number `first` on they set `held` and wait for `gate`."""
    step = InterpretedDecoder.__call__

    def counted(*arguments):
        counted.count += 1
        if counted.count >= first:
            counted.held.set()
            assert counted.gate.wait(60)
        return step(*arguments)

    counted.count, counted.held, counted.gate = 0, threading.Event(), threading.Event()
    monkeypatch.setattr(InterpretedDecoder, "__call__", counted)
    yield counted
    counted.gate.set()
