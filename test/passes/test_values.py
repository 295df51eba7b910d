"""No pass changes what a program computes."""

import pytest
import torch
from small_programs import FOLDER, NAMES, Example, assert_close, assert_same, compiled, load, passes

from mpk.dialects import program, sched, task
from mpk.passes.base import level_of
from mpk.passes.pipeline import run_passes
from mpk.passes.schedule.assign import Schedule
from mpk.passes.schedule.events import Events
from mpk.passes.schedule.expand import Expand
from mpk.passes.schedule.use_tags import UseTags
from mpk.passes.tensor.fuse import Fuse
from mpk.passes.tiling.tile import Tile


@pytest.fixture(autouse=True)
def one_thread():
    """On tiles this small, torch's threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", NAMES)
def test_each_pass_keeps_the_values(name):
    module = load(name)
    example = Example(module)
    original = before = example.interpret(module)
    for seed, step in enumerate(passes()):
        tiled, text = level_of(program.entry_of(module)) != "tensor", str(module)
        if str(run_passes(module, [step])) == text:
            continue
        module = program.parse(str(module))  # the text alone is enough to go on from
        after = example.interpret(module, seed)
        assert_close(after, original)
        if tiled:
            assert_same(after, before)
        before = after


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("option", [Fuse(neighbours=False), Tile(workers=1), Tile(workers=9, stripes=3)], ids=str)
def test_other_cuts_keep_the_values(name, option):
    example = Example(load(name))
    assert_close(example.interpret(compiled(name, option), seed=0), example.interpret(load(name)))


@pytest.mark.parametrize("name", NAMES)
def test_any_order_that_the_events_allow_gives_the_same_bits(name):
    example, module = Example(load(name)), compiled(name, stage="task")
    example.calls = example.calls[:2]
    in_order = example.interpret(module)
    for seed in range(8):
        assert_same(example.interpret(module, seed), in_order)


def test_random_orders_expose_each_missing_family_of_events():
    example, module = Example(load("chain")), compiled("chain", stage="task")
    families = len(task.events_in(program.entry_of(module)))
    assert families == 4
    for index in range(families):
        broken = module.clone()
        function = program.entry_of(broken)
        function.body.block.erase_op(task.events_in(function)[index])
        with pytest.raises(AssertionError):
            assert_same(example.interpret(broken, seed=0), example.interpret(module))


@pytest.mark.parametrize("name", NAMES)
def test_an_expanded_program_runs_and_can_be_scheduled(name):
    example, module = Example(load(name)), compiled(name, stage="task")
    example.calls = example.calls[:2]
    expanded = program.parse(str(run_passes(module.clone(), [Expand()])))
    assert {grid.count * grid.trips for grid in task.grids_in(program.entry_of(expanded))} == {1}
    run_passes(expanded, passes(Schedule(workers=3)))
    assert_same(example.interpret(expanded, seed=1), example.interpret(module))


@pytest.mark.parametrize("name", NAMES)
def test_the_printed_kernel_gives_the_values(name):
    example = Example(load(name))
    assert_close(example.emulate(compiled(name)), example.interpret(load(name)))


@pytest.mark.parametrize("name", ["carried_copy", "decoder"])
def test_no_way_to_signal_or_deal_changes_a_bit(name):
    example, module = Example(load(name)), compiled(name)
    assert sched.schedule_of(program.entry_of(module)).tagged
    expected, counters = example.emulate(module), UseTags(enabled=False)
    for options in ([counters], [counters, Events(coarse=True), Schedule(workers=3)], [Schedule(workers=2, pages=2)]):
        assert_same(example.emulate(compiled(name, *options)), expected)


def test_the_printed_kernel_gives_the_values_without_fusion():
    example = Example(load("decoder"))
    assert_close(example.emulate(compiled("decoder", Fuse(neighbours=False))), example.interpret(load("decoder")))


@pytest.mark.parametrize("level", ["tensor", "fused", "task", "sched"])
def test_files_from_the_first_release_still_compile_and_run(level):
    """Never print these files again: they stand for the ones that users have stored."""
    example, module = Example(load("decoder")), program.read(FOLDER / "stored" / f"0.1-{level}.mlir")
    expected = example.interpret(load("decoder"))
    assert_close(example.interpret(module), expected)
    assert_close(example.interpret(run_passes(module, passes()), seed=0), expected)
