"""Integers are handed on by tags like any other value, and a schedule says why it has none."""

import pytest
import torch
from small_programs import compiled

import mpk
from mpk.dialects import program, sched
from mpk.passes.pipeline import Pipeline, run_passes
from mpk.passes.schedule.use_tags import UseTags
from mpk.passes.tensor.fuse import Fuse

RELAY = """func.func @main(%x: tensor<1x16xf32>) -> tensor<1x16xf32> {
  %in = mpk_task.argument %x : memref<1x16xf32>
  %ids = mpk_task.alloc : memref<1x16xELEMENT>
  %out = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @narrow shape([4]) {
    %from = mpk_task.view read %in at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %to = mpk_task.view write %ids at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xELEMENT>
    %tile = mpk_tile.load %from : vector<1x4xf32>
    mpk_tile.store %tile, %to
  }
  mpk_task.grid @widen shape([2]) {
    %from = mpk_task.view read %ids at((d0)[s0] -> (0, d0 * 8)) : memref<1x8xELEMENT>
    %to = mpk_task.view write %out at((d0)[s0] -> (0, d0 * 8)) : memref<1x8xf32>
    %tile = mpk_tile.load %from : vector<1x8xf32>
    mpk_tile.store %tile, %to
  }
  %y = mpk_task.result %out : tensor<1x16xf32>
  func.return %y : tensor<1x16xf32>
}"""


def schedule_in(module):
    return sched.schedule_of(program.entry_of(module))


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tags", [True, False])
def test_integers_are_handed_on(tags, device):
    module = program.parse(RELAY.replace("ELEMENT", "i32"))
    mpk.run_pipeline(module, ["mpk-events,mpk-schedule", UseTags(enabled=tags)])
    assert list(schedule_in(module).signals.values()) == ["tags" if tags else "counter"]
    assert schedule_in(module).untagged is None
    run = mpk.load(module, device=device)
    x = torch.tensor([[0, 1, -1, 2.75, 255, 257, 65535, 65536, 151935, -65537, 2**24 - 1, -(2**24), 2**30, 7, 8, -9.5]])
    for given in (x, x.flip(1)):
        assert torch.equal(run(given.cuda() if device == "cuda" else given).cpu(), given.trunc())


def test_a_schedule_says_why_it_has_no_tags():
    module = run_passes(program.parse(RELAY.replace("ELEMENT", "i1")), [Pipeline()])
    assert schedule_in(program.parse(str(module))).untagged.data == "%ids holds i1"


def test_a_decode_step_that_loses_its_tags_says_so(capsys):
    """Here its logits are both a result and read by another task."""
    module = compiled("decoder")
    assert schedule_in(module).tagged and not capsys.readouterr().err
    module = compiled("decoder", Fuse(neighbours=False))
    assert not schedule_in(module).tagged
    assert f"slower than tags, because {schedule_in(module).untagged.data}" in capsys.readouterr().err
