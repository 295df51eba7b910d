"""The profile, on times recorded by the emulator and on times made up to have a known answer."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from mpk.bench import floor
from mpk.bench.timeline import Timeline
from mpk.dialects import program
from mpk.lowering.cuda import emit_cuda
from mpk.lowering.layout import WORKER_BITS, KernelLayout
from mpk.passes import pipeline
from mpk.passes.schedule.assign import Schedule
from mpk.passes.tiling.tile import Tile
from support import FEW_SMS, engine_for, random_model, tiny_config

TWO_LINEARS = """
func.func @chain(%x: tensor<1x16xbf16>) -> tensor<1x16xbf16> {
  %a = mpk.weight ["first.weight"] : tensor<16x16xbf16>
  %b = mpk.weight ["second.weight"] : tensor<16x16xbf16>
  %h = mpk.linear %x, %a : tensor<1x16xbf16>
  %y = mpk.linear %h, %b : tensor<1x16xbf16>
  return %y : tensor<1x16xbf16>
}
"""


def scheduled(**options):
    passes = pipeline.with_options(pipeline.passes_up_to("sched"), [Tile(workers=2), Schedule(**options)])
    return pipeline.run_passes(program.parse(TWO_LINEARS), passes)


@pytest.fixture
def made_up():
    microseconds = [[0, 0, 4], [0, 0, 8], [4, 9, 12], [8, 9, 12]]
    records = (10**15 + 1000 * np.array(microseconds)) << WORKER_BITS | np.array([[0], [1], [0], [1]])
    return Timeline(KernelLayout(scheduled(profile=True)), records.flatten())


def test_losses_name_each_cause(made_up):
    losses = made_up.losses(cache_bytes=0, bandwidth=512e6)  # each weight takes 1 microsecond
    assert {cause: time for cause, time in losses["first"].items() if time} == {"streaming": 5}
    expected = {"waiting": 1, "imbalance": 1, "hand-off": 1, "streaming": 2}
    assert {cause: time for cause, time in losses["second"].items() if time} == expected


def test_the_trace_has_a_wait_and_a_work_for_each_task(made_up):
    events = [event for event in json.loads(made_up.perfetto())["traceEvents"] if event["ph"] == "X"]
    second = [(event["name"], event["tid"], event["ts"], event["dur"]) for event in events[4:]]
    assert second == [("wait", 0, 4, 5), ("second", 0, 9, 3), ("wait", 1, 8, 1), ("second", 1, 9, 3)]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_draws_the_page_and_shows_names_as_text(made_up, tmp_path):
    name = "</script><b id=injected>$DATA"
    (tmp_path / "page.html").write_text(made_up.page(name, [["operator", "total"], [name, "1.5"]]))
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", "--headless", "--disable-gpu", *quiet, *as_root, f"--user-data-dir={tmp_path}", "--dump-dom"]
    page = subprocess.run([*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert f'<h1 id="title">{html.escape(name)}</h1>' in page.stdout
    assert f"<td>{html.escape(name)}</td><td>1.5</td>" in page.stdout
    assert re.search(r'<canvas id="chart"[^>]* height="70"', page.stdout)


def test_a_kernel_that_is_not_profiled_records_nothing():
    assert "record_time" in emit_cuda(scheduled(profile=True))
    assert "record_time" not in emit_cuda(scheduled())


def test_profiling_keeps_the_tokens_and_accounts_for_the_whole_last_step():
    engine = engine_for(random_model(tiny_config("qwen3")), "emulator", target=FEW_SMS)
    rows, kernel = engine.start([[1, 2, 3]], [40]), engine.compile([Schedule(profile=True)])
    assert kernel.generate(rows, ()) == engine.decoder.generate(rows, ())
    timeline = Timeline(kernel.layout, kernel.timeline.numpy())
    for span in timeline.spans.values():
        assert (span.start < span.inputs).all() and (span.inputs < span.end).all()
    function, cache_bytes = program.entry_of(engine.fused), 2 * 2 * 2 * 32 * 2 * 42
    total = sum(sum(row.values()) for row in timeline.losses(cache_bytes, bandwidth=1e12).values())
    assert total == pytest.approx(timeline.length - floor.floor_bytes(function, 42) / 1e6)
