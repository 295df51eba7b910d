"""The list of calls that the CPU executor and prefill run."""

import pytest
import torch

import mpk
from mpk.dialects import program

ROW = "tensor<1x8xf32>"


def loop(trips):
    return program.parse(f"""func.func @f(%x: {ROW}) -> {ROW} {{
      %y = mpk.repeat %x trips({trips}) {{
      ^bb0(%h: {ROW}):
        %step = mpk.map exp %x : {ROW}
        %unused = mpk.map sin %h : {ROW}
        %next = mpk.map add %h, %step : {ROW}
        mpk.yield %next
      }} : {ROW}
      func.return %y : {ROW}
    }}""")


def test_what_trips_share_is_computed_once():
    run = mpk.load(loop(5), device="cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.equal(run(torch.zeros(1, 8)), torch.full((1, 8), 5.0))
    counts = {event.key: event.count for event in profile.key_averages()}
    assert [counts.get(f"aten::{name}") for name in ("exp", "sin", "add")] == [1, None, 5]


def test_an_endless_loop_is_refused():
    with pytest.raises(mpk.Error, match="the limit is 1000000"):
        mpk.load(loop(2**30), device="cpu")
