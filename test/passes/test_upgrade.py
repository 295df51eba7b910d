"""Stored IR that another tool has read, so that mpk's reader has not upgraded it."""

import pytest
import torch
from small_programs import FOLDER, Example, assert_same, load
from xdsl.parser import Parser

import mpk
from mpk.dialects import loop, program


def stored(level):
    module = Parser(program.new_context(), (FOLDER / "stored" / f"0.1-{level}.mlir").read_text()).parse_module()
    assert "mpk.decode" in program.entry_of(module).attributes
    return module


def loop_in(module):
    return loop.loop_of(program.entry_of(module))


@pytest.mark.parametrize("level", ["tensor", "fused", "task", "sched"])
@pytest.mark.parametrize("name", ["mpk-upgrade", "mpk-recognize"])
def test_any_pass_gives_it_the_loop_of_plain_decoding(level, name):
    mpk.run_pipeline(module := stored(level), name)
    assert "mpk.decode" not in str(module)
    assert str(loop_in(module)) == str(loop_in(load("decoder")))


def test_it_is_printed_and_loaded_as_its_file_is_and_stays_as_it_was():
    module, path, example = stored("sched"), FOLDER / "stored" / "0.1-sched.mlir", Example(load("decoder"))
    source = mpk.emit_cuda(module)
    assert "sample_rows<43>" in source and source == mpk.emit_cuda(program.read(path))
    given = torch.tensor([[5, 6], [0, 0], [1, 0]], dtype=torch.int32)
    assert_same(*(mpk.load(ir, example.weights, "emulator", max_context=32)(*given) for ir in (module, path)))
    assert str(module) == str(stored("sched"))
