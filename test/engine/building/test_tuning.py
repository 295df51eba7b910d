"""The search, and the records that it leaves."""

import pytest

from mpk.bench.tune import search
from mpk.common.errors import Error
from mpk.dialects import program
from mpk.dialects.target import Target
from mpk.engine.building import cached_ir, tuning
from mpk.passes.schedule.assign import Schedule
from mpk.passes.tensor.encode_weights import EncodeWeights
from mpk.passes.tiling.tile import Tile
from support import FEW_SMS, tiny_config

STORED = """{
  "format": 1, "passes": "mpk-tile{workers=128 stripes=8},mpk-schedule{in_flight=1 scout_share=0.9}", "context": 640
}"""
"""As the first release wrote it. Every later one must read it."""


def test_the_search_keeps_real_gains_and_ignores_noise():
    def time_with(options):
        tile, schedule = options
        return 1.0 - 0.2 * (schedule.in_flight == 3) - 0.1 * (tile.stripes == 8) - 0.001 * (schedule.scout == 4)

    best, fastest, default = search(Target.named("h100"), [Schedule(pages=4)], time_with)
    assert (best, fastest, default) == ([Tile(stripes=8), Schedule(pages=4, in_flight=3)], pytest.approx(0.7), 1.0)


def test_a_record_gives_back_its_options(tmp_path):
    options, path = [Tile(workers=128, stripes=8), Schedule(in_flight=1, scout_share=0.9)], tmp_path / "record.json"
    assert tuning.load(path, 640) == []
    tuning.save(path, options, 640, card="a card")
    assert tuning.load(path, 640) == options
    path.write_text(STORED)
    assert tuning.load(path, 640) == options
    assert tuning.load(path, 8192) == [Tile(workers=128), options[1]]


@pytest.mark.parametrize("text", ["", "[]", STORED[:40], STORED.replace("1,", "2,"), STORED.replace("tile", "tall")])
def test_a_damaged_or_newer_record_is_named(text, tmp_path):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(Error, match=r"cannot read the tuning record .*record\.json .*; delete it, or run mpk tune"):
        tuning.load(tmp_path / "record.json", 640)


def test_records_are_by_shape_format_batch_and_card():
    def path(card="a", rows=1, weights="bf16", **changes):
        module, _ = cached_ir.fused(tiny_config("llama", **changes), rows, FEW_SMS, [EncodeWeights(weights)])
        return tuning.record_path(program.entry_of(module), card)

    assert path() == path(rms_norm_eps=1e-3)
    assert len({path(), path(card="b"), path(rows=2), path(weights="fp8"), path(hidden_size=96)}) == 5
