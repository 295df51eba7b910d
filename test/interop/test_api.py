import subprocess
import sys

import pytest

import mpk
from mpk.dialects import program
from mpk.passes.base import level_of
from mpk.passes.tensor.fuse import Fuse
from support import EXAMPLE, ROOT

OTHER = "func.func @other(%x: tensor<4xf32>) -> tensor<4xf32> {\n  func.return %x : tensor<4xf32>\n}\n"


def test_passes_run_in_place_and_other_functions_stay():
    ir = program.parse(OTHER + EXAMPLE.read_text())
    other, before = str(ir.body.block.first_op), str(ir)
    source = mpk.emit_cuda(ir)
    assert "mpk_kernel(Launch, Buffers)" in source and str(ir) == before
    mpk.run_pipeline(ir, ["mpk-recognize,cse", Fuse()])
    assert "mpk.fused" in str(ir)
    mpk.run_pipeline(ir, "mpk-pipeline")
    assert level_of(program.entry_of(ir)) == "sched" and str(ir.body.block.first_op) == other
    assert mpk.emit_cuda(ir) == source


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("mpk-fuse,mpk-tile{workers=0}", "positive"),
        ("mpk-fuze", "mpk's are"),
        ("mpk-tile{", "cannot read"),
        (3, "not 3"),
    ],
)
def test_a_failure_leaves_the_module_as_it_was(passes, message):
    ir = program.read(EXAMPLE)
    before = str(ir)
    with pytest.raises(mpk.Error, match=message):
        mpk.run_pipeline(ir, passes)
    assert str(ir) == before


def test_text_is_not_a_module():
    with pytest.raises(mpk.Error, match="not a str"):
        mpk.emit_cuda(EXAMPLE.read_text())


def test_torch_is_not_loaded():
    code = "import sys, mpk; mpk.run_pipeline, mpk.emit_cuda; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
