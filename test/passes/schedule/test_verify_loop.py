"""Each test breaks one thing in a decode step or its loop, which `mpk-verify-schedule` must then refuse."""

import pytest
from small_programs import FOLDER, compiled, passes

from mpk.common.errors import ScheduleError
from mpk.dialects import program
from mpk.lowering.cuda import emit_cuda
from mpk.passes.pipeline import run_passes

MEET = "mpk_loop.meet\n"


@pytest.fixture(scope="module")
def schedule():
    return str(compiled("decoder"))


def edited(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


@pytest.mark.parametrize("before", [None, "%logits, %likeliest =", "%ends ="], ids=["absent", "early", "late"])
def test_the_meeting_comes_between_the_step_and_the_sampler(schedule, before):
    text = edited(schedule, MEET, "")
    text = edited(text, before, MEET + before) if before else text
    with pytest.raises(ScheduleError, match=r"race on %head_out: @head writes it and mpk_loop.sample reads it, but no"):
        emit_cuda(program.parse(text))


def test_a_later_phase_needs_a_meeting_of_its_own(schedule):
    commit = "mpk_loop.commit %batch, %drawn, %ends"
    greedy = """
      } mpk_loop.phase {
        %rows = mpk_loop.batch : !mpk_loop.batch
        %unused, %next = mpk_loop.call @main %rows, %pages : tensor<?x43xf32>, tensor<?xi32>
        mpk_loop.meet
        mpk_loop.commit %rows, %next"""
    emit_cuda(program.parse(edited(schedule, commit, commit + greedy)))
    with pytest.raises(ScheduleError, match=r"race on %argmax_out: @argmax writes it and mpk_loop.commit reads it"):
        emit_cuda(program.parse(edited(schedule, commit, commit + edited(greedy, MEET, ""))))


@pytest.mark.parametrize(("operands", "name"), [("%tokens, %slots", "positions"), ("%positions, %tokens", "slots")])
def test_the_cache_is_found_by_the_batchs_positions_and_slots(operands, name):
    text = edited((FOLDER / "decoder.mlir").read_text(), "%cache, %positions, %slots", f"%cache, {operands}")
    with pytest.raises(ScheduleError, match=f"@attention must take its {name} from the batch's {name}"):
        run_passes(program.parse(text), passes())
