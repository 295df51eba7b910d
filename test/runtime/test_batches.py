"""A row's bits depend on neither the batch, nor how it is tiled, nor how its tasks are dispatched."""

import pytest
import torch
from batches import CONTEXT, Batches

from mpk.common.errors import KernelError
from mpk.dialects import program, sched, tile
from mpk.dialects.target import Target
from mpk.passes.schedule.assign import Schedule
from mpk.passes.tensor.encode_weights import EncodeWeights
from mpk.passes.tiling.tile import Tile
from mpk.runtime.interpret.decoding import Row
from mpk.runtime.interpret.task_interpreter import TaskInterpreter
from mpk.runtime.launch.token_loop import DecodeKernel
from support import FEW_SMS, relative_error, tiny_config

NO_BULK_COPY = Target(86, 3, 99 * 1024)
SCOUTING = Target(90, 4, 227 * 1024, 3352)


def arguments(positions):
    slots = torch.arange(len(positions), dtype=torch.int32)
    return torch.stack([(7 * slots + 1) % 200, torch.tensor(positions, dtype=torch.int32), slots])


def is_dynamic(module):
    return any(run.dynamic for run in sched.schedule_of(program.entry_of(module)).runs)


CASES = {
    # Several chunks of terms with a ragged end, several groups of outputs, and shares of several blocks.
    "wide": (tiny_config("qwen3", intermediate_size=1100), FEW_SMS, Tile(stripes=2), "bf16", 19),
    "eleven stripes": (tiny_config("llama", num_key_value_heads=1), NO_BULK_COPY, Tile(workers=11), "bf16", 5),
    # Outputs come 8 at a time, a task of 32 rows is followed by one of 10, and each has a few of the gate's columns.
    "many rows and no wide form": (
        tiny_config("llama", intermediate_size=1100, num_hidden_layers=1),
        NO_BULK_COPY,
        Tile(stripes=1),
        "bf16",
        42,
    ),
    "window": (tiny_config("mistral", sliding_window=70), SCOUTING, Tile(workers=20), "bf16", 5),
    "experts": (
        tiny_config("qwen3_moe", num_experts=40, num_experts_per_tok=3, moe_intermediate_size=48),
        SCOUTING,
        Tile(),
        "bf16",
        18,
    ),
    "rows that overfill a default stage": (tiny_config("llama", intermediate_size=2290), FEW_SMS, Tile(), "bf16", 5),
    "one stripe": (tiny_config("gpt2", n_inner=2100, n_positions=CONTEXT), FEW_SMS, Tile(stripes=1), "fp8", 3),
}


@pytest.mark.parametrize(("config", "target", "cut", "weights", "rows"), CASES.values(), ids=CASES)
def test_a_row_has_the_same_bits_alone_and_in_a_ragged_batch(config, target, cut, weights, rows):
    batches = Batches(config, rows, target, [cut, EncodeWeights(weights)])
    given = arguments([(600, 0, 79, 16, 300)[row % 5] + row // 5 for row in range(rows)])
    module = batches.module(rows, Tile(cut.workers, cut.stripes, batched=True), Schedule(dynamic=True))
    assert tile.is_batched(module) and is_dynamic(module)
    logits, chosen = DecodeKernel(module, batches.state)(*given)
    assert torch.equal(chosen.long(), logits.argmax(-1))

    alone = batches.kernel(1)
    for row in {0, 1, 2, rows - 2, rows - 1}:
        assert torch.equal(alone(*given[:, row : row + 1])[0][0], logits[row])
    meaning, _ = TaskInterpreter(program.entry_of(module), batches.state, seed=0)(*given)
    assert relative_error(logits, meaning) < 0.01


WIDE = {
    # The down projection is split along K, and one chain ends in half a slice.
    "split": (tiny_config("qwen3", intermediate_size=2112, num_hidden_layers=1), 20),
    "biases, and a K that is no whole step": (tiny_config("gpt2", n_inner=200, n_positions=CONTEXT, n_layer=1), 40),
    "more rows than a warp has lanes": (tiny_config("llama", intermediate_size=128, num_hidden_layers=1), 70),
    "experts": (tiny_config("mixtral", num_local_experts=4, intermediate_size=16, num_hidden_layers=1), 35),
    "grouped experts": (tiny_config("mixtral", num_local_experts=4, intermediate_size=64, num_hidden_layers=1), 10),
}


@pytest.mark.parametrize(("config", "rows"), WIDE.values(), ids=WIDE)
def test_a_row_has_the_same_bits_alone_and_in_a_wide_step(config, rows):
    batches = Batches(config, rows, options=[Tile(stripes=1)])
    given = arguments([row % 19 for row in range(rows)]) % 200
    module = batches.module(rows)
    assert tile.is_wide(module) and ("part(" in str(module)) == (rows == 20)
    assert ("grouped_experts" in str(module)) == (rows == 10)
    logits, chosen = DecodeKernel(module, batches.state)(*given)
    assert torch.equal(chosen.long(), logits.argmax(-1))
    alone = batches.kernel(1)
    for row in (0, 9, rows - 1):
        assert torch.equal(alone(*given[:, row : row + 1])[0][0], logits[row])
    meaning, _ = TaskInterpreter(program.entry_of(module), batches.state, seed=0)(*given)
    assert relative_error(logits, meaning) < 0.01


@pytest.fixture(scope="module")
def batches():
    return Batches(tiny_config("llama"), 3, options=[Tile(batched=True)])


ROWS = [Row(5, 100, 0, 3), Row(6, 0, 1, 1), Row(7, 15, 2, 2)]


def test_dispatch_changes_no_bit_over_several_steps_and_launches(batches):
    static, dynamic = (batches.kernel(3, Schedule(dynamic=choice)) for choice in (False, True))
    expected = static.generate(ROWS, ())
    assert [len(tokens) for tokens in expected] == [3, 1, 2]
    assert [dynamic.generate(ROWS, ()) for _ in range(2)] == [expected] * 2
    given = arguments([103, 1, 17])
    assert torch.equal(dynamic(*given)[0], static(*given)[0])


def test_a_lost_signal_ends_a_dynamic_kernel_and_the_next_request_works(batches):
    kernel = batches.kernel(3, Schedule(dynamic=True))
    expected = kernel.generate(ROWS, ())
    kernel.counters[0] -= 1
    with pytest.raises(KernelError, match="waited for the event @gather"):
        kernel.generate(ROWS, ())
    assert kernel.generate(ROWS, ()) == expected
