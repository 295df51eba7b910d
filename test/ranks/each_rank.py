"""What every rank runs for test_processes.py: torchrun ... each_rank.py DEVICE, then the arguments of `mpk`."""

import sys

import pytest
import torch

import mpk
from mpk.cli.main import main
from mpk.runtime.distributed.ranks import Processes
from mpk.runtime.interpret.decoding import Row
from mpk.runtime.interpret.sampling import Sampling
from support import assert_follows, engine_for, generate_and_replay, random_model, relative_error, tiny_config


def check_engine(ranks, device):
    """On a GPU, one row hands data on by tags, and five by counters and remote schedulers."""
    model = random_model(tiny_config("qwen3", intermediate_size=128, num_attention_heads=8))
    engine = engine_for(model, device, rows=5, batching=True, ranks=ranks)
    engine.set_page_table([engine.pool[8 * slot : 8 * slot + 8] for slot in range(5)])
    sequences, logits = generate_and_replay(engine, model, steps=4)
    assert_follows(model, sequences, logits)
    assert relative_error(logits, engine_for(model, "cpu", rows=5).logits(sequences, prefilled=20)) < 0.02
    assert torch.equal(engine.logits(sequences[:1], prefilled=20), logits[:1])
    ranks.agree(logits.tolist(), "have different logits")

    row = Row(7, 0, 0, 100, Sampling(1.0, seed=1))
    cut = engine.decode([row], (), lambda made: ranks.rank != ranks.count - 1)[0]
    ranks.agree(cut, "ended on different steps")
    assert engine.decode([row._replace(wanted=len(cut))], ())[0] == cut


def check_layers(ranks, device):
    torch.manual_seed(0)
    x, residual, weight = (torch.randn(shape).bfloat16() for shape in [(2, 64), (2, 32), (32, 64)])

    def build(rows):
        meta, y = [torch.tensor([0]), torch.zeros(1, 4, dtype=torch.long)], torch.zeros(rows, 32).bfloat16()
        kernel = mpk.PersistentKernel(ranks.count, ranks.rank, None, 0, 2, meta, device=device)
        own = [kernel.attach_input(whole.chunk(ranks.count, 1)[ranks.rank].clone()) for whole in (x[:rows], weight)]
        partial = kernel.new_tensor((rows, 32), io_category="nvshmem_tensor")
        buffer = kernel.new_tensor((ranks.count, rows, 32), io_category="nvshmem_tensor")
        kernel.linear_with_residual_layer(*own, kernel.attach_input(residual[:rows]), partial)
        kernel.allreduce_layer(partial, buffer, kernel.attach_input(y))
        kernel.compile()
        return kernel, y

    kernel, y = build(2)
    kernel()
    assert relative_error(y, x.float() @ weight.float().T + residual) < 0.005
    if ranks.count > 1:
        with pytest.raises(mpk.Error, match="ranks 0 and 1 have different layers"):
            build(2 - ranks.rank % 2)


if __name__ == "__main__":
    _, device, *command = sys.argv
    ranks = Processes()
    if device == "cuda":
        torch.cuda.set_device(ranks.rank)
    check_engine(ranks, device)
    check_layers(ranks, device)
    sys.exit(main([*command, "--device", device]))
