"""What every rank runs for test_processes.py: torchrun ... each_rank.py DEVICE, then the arguments of `mpk`."""

import sys
from contextlib import closing

import pytest
import torch
from traffic import requests_for, run

import mpk
from mpk.checkpoint.checkpoint import Checkpoint
from mpk.cli.main import main
from mpk.engine.batching.scheduler import Scheduler
from mpk.engine.batching.team import FINISHED, LeadingEngine, Team, follow
from mpk.engine.engine import Engine, EngineOptions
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


def check_set_aside(device):
    """Each rank saves and restores its own heads."""
    model = random_model(tiny_config("qwen3", intermediate_size=128, num_attention_heads=8))
    checkpoint, team = Checkpoint(model), Team()
    options = EngineOptions(rows=2, batching=True, cache_tokens=96)
    engine = (Engine if team.rank else LeadingEngine)(
        checkpoint.architecture, checkpoint.weights(), device, options, team
    )
    if team.rank:
        follow(team, engine)
    else:
        with closing(Scheduler(engine)) as scheduler:
            prompts, counts = [[1] * 15, [2] * 31], [40, 30]
            expected = [run(scheduler, [request])[0] for request in requests_for(prompts, counts)]
            scheduler._steps = 1  # or a GPU could finish the first before the second joins
            assert run(scheduler, requests_for(prompts, counts)) == expected and scheduler.set_asides == 1
        team.call(None)
    team.leave(FINISHED)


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
    check_set_aside(device)
    check_layers(ranks, device)
    sys.exit(main([*command, "--device", device]))
