"""Finds the fastest tile sizes, attention split and prefetch depths by timing them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xdsl.passes import ModulePass

from mpk.common.errors import UnsupportedError
from mpk.common.notices import notice
from mpk.dialects.target import Target
from mpk.passes.schedule.assign import Schedule
from mpk.passes.tiling.tile import Tile

WORTHWHILE = 0.997
"""A candidate must take less than this share of the best time so far; anything closer is noise."""

Options = list[ModulePass]


def candidates(target: Target) -> list[tuple[type[ModulePass], str, list[Any]]]:
    power_of_two = 1 << target.sms.bit_length() - 1
    return [
        (Schedule, "scout", [0, 4, 10] if target.bulk_copy else []),  # first, since the default in_flight follows it
        (Schedule, "in_flight", [1, 2, 3]),
        (Schedule, "scout_share", [0.9] if target.bulk_copy else []),
        (Tile, "stripes", [4, 8]),
        (Tile, "workers", [power_of_two] if power_of_two < target.sms else []),
    ]


def search(target: Target, given: Options, time_with: Callable[[Options], float]) -> tuple[Options, float, float]:
    """Changes one option of `given` at a time, keeping what helps. Returns the best, its time and the first."""
    best = list({type(option): option for option in [Tile(), Schedule(), *given]}.values())
    default = fastest = time_with(best)
    notice("default: %.4f ms a token", default)
    for kind, name, values in candidates(target):
        for value in values:
            trial = [replace(option, **{name: value}) if isinstance(option, kind) else option for option in best]
            try:
                time = time_with(trial)
            except UnsupportedError as error:
                notice("%s=%s: %s", name, value, error)
                continue
            notice("%s=%s: %.4f ms a token", name, value, time)
            if time < WORTHWHILE * fastest:
                best, fastest = trial, time
    return best, fastest, default
