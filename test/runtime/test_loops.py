"""Every executor does what a program's `mpk_loop.serve` says, and nothing that it leaves out."""

import pytest
import torch

import mpk
from mpk.dialects import program
from mpk.dialects.target import Target
from mpk.passes import pipeline
from mpk.runtime.interpret.decoding import InterpretedDecoder, Row, Segment
from mpk.runtime.interpret.sampling import GREEDY, Sampling, sample
from mpk.runtime.launch import devices, gpu
from mpk.runtime.launch.token_loop import DecodeKernel
from mpk.runtime.state.storage import State

STEP = """
func.func @step(%tokens: tensor<?xi32>, %positions: tensor<?xi32>, %slots: tensor<?xi32>)
    -> (tensor<?x32xf32>, tensor<?xi32>) attributes {mpk.rows = 3} {
  %table = mpk.weight ["table"] : tensor<32x32xf32>
  %logits = mpk.gather %table, %tokens : tensor<?x32xf32>
  %next = mpk.argmax %logits : tensor<?xi32>
  func.return %logits, %next : tensor<?x32xf32>, tensor<?xi32>
}
"""
TABLE = torch.eye(32).roll(1, 1)
"""The likeliest token is the last one plus 1, but a draw is seldom that."""
ROWS = [Row(0, 0, 0, 9, GREEDY), Row(20, 4, 1, 7, Sampling(1.0, seed=1)), Row(1, 2, 2, 8, Sampling(2.0, seed=2))]
STOPS = [3, 4, 5, 24]
LOOPS = {
    "plain": [{"sample", "stop"}],
    "greedy": [{"stop"}],
    "past stop tokens": [{"sample"}],
    "three phases": [{"sample"}, {"stop"}, set()],
}
DEVICES = ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def phase_text(parts):
    tokens = "%drawn" if "sample" in parts else "%likeliest"
    return f"""mpk_loop.phase {{
      %batch = mpk_loop.batch : !mpk_loop.batch
      %logits, %likeliest = mpk_loop.call @step %batch : tensor<?x32xf32>, tensor<?xi32>
      mpk_loop.meet
      {"%drawn = mpk_loop.sample %batch, %logits, %likeliest : tensor<?xi32>" if "sample" in parts else ""}
      {f"%ends = mpk_loop.is_stop {tokens} : tensor<?xi1>" if "stop" in parts else ""}
      mpk_loop.commit %batch, {tokens}{", %ends" if "stop" in parts else ""}
    }}"""


def decoder(phases, device):
    module = program.parse(f"{STEP} mpk_loop.serve {{ {' '.join(map(phase_text, phases))} }}")
    state = State({"table": TABLE}, devices.memory_of(device), len(ROWS), 32)
    if device == "cpu":
        return InterpretedDecoder(program.entry_of(module), state)
    (gpu.target_of(state.device) if device == "cuda" else Target(90, 2, 227 * 1024)).attach(module)
    return DecodeKernel(pipeline.run_passes(module, [pipeline.Pipeline()]), state)


def expected(phases, row):
    made, token = [], row.token
    for step in range(row.wanted):
        parts = phases[step % len(phases)]
        token = sample(
            TABLE[token], (token + 1) % 32, row.sampling if "sample" in parts else GREEDY, row.position + step
        )
        made.append(token)
        if "stop" in parts and token in STOPS:
            break
    return made


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LOOPS)
def test_the_loop_decides_the_tokens(name, device):
    tokens = {name: [expected(phases, row) for row in ROWS] for name, phases in LOOPS.items()}
    own, run = tokens.pop(name), decoder(LOOPS[name], device)
    assert own not in tokens.values()
    assert run.generate(ROWS, STOPS) == own
    assert run.generate(ROWS, STOPS) == own  # a launch begins with the first phase, wherever the last one ended


def test_pieces_of_prompts_need_segments():
    with pytest.raises(mpk.Error, match=r"pieces of prompts need a loop whose .* takes an mpk_loop.segments"):
        decoder(LOOPS["plain"], "cpu").generate([], (), segments=[Segment(0, 0, [1, 2])])
