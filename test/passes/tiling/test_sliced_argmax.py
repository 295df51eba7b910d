"""An argmax of part of a tensor counts from the part's start, and sees nothing beyond its end."""

import pytest
import torch

import mpk
from mpk.common.errors import UnsupportedError
from mpk.dialects import program
from mpk.passes import pipeline

SLICED = """
func.func @choose(%x: tensor<1x64xf32>) -> tensor<1xi32> {{
  %part = mpk.slice %x start({start}) : tensor<1x{width}xf32>
  %best = mpk.argmax %part : tensor<1xi32>
  return %best : tensor<1xi32>
}}
"""


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_the_best_of_the_part_wins(device):
    module = pipeline.run_passes(program.parse(SLICED.format(start=8, width=44)), [pipeline.Pipeline()])
    assert mpk.load(module, device=device)(torch.arange(64.0)[None]).tolist() == [43]


def test_a_part_that_ends_inside_a_quad_is_refused():
    with pytest.raises(UnsupportedError, match=r"columns 0 to 42 .* device='cpu' only"):
        pipeline.run_passes(program.parse(SLICED.format(start=0, width=42)), [pipeline.Pipeline()])
