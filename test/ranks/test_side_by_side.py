"""Ranks that share a process: on the CPU executor, and on SMs of their own in the emulator or on one GPU."""

import pytest
import torch
from routing import assert_follows_but_for_near_ties
from small_programs import stack_of_mlps
from xdsl.dialects.builtin import IntegerAttr, i64

import mpk
from mpk.common.errors import KernelError
from mpk.dialects import program, sched, tensor
from mpk.dialects.target import Target
from mpk.lowering.layout import COUNTER_PITCH
from mpk.passes import pipeline
from mpk.passes.schedule.assign import Schedule
from mpk.passes.tensor.encode_weights import EncodeWeights
from mpk.passes.tensor.shard import Shard
from mpk.runtime.distributed.ranks import Ranks
from mpk.runtime.interpret.sampling import Sampling
from mpk.runtime.interpret.task_interpreter import TaskInterpreter
from mpk.runtime.state.storage import State
from mpk.runtime.weights.stacked import Stacked
from support import assert_correct, engine_for, generate_and_replay, random_model, relative_error, tiny_config

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
PROMPT = [5, 6, 7]


def split(model, device, ranks, **options):
    target = None if device == "cuda" else Target(90, 2 * ranks, 227 * 1024)
    return engine_for(model, device, target=target, ranks=Ranks(ranks), **options)


def whole_weights(engine):
    weights = [op.weight.owner for op in engine.fused.walk() if isinstance(op, tensor.ProjectionOp)]
    return {name.split(".")[-2] for op in weights if not op.shard for name in op.names}


@pytest.fixture(scope="module")
def model():
    """With 2 KV heads, and a vocabulary that no number of ranks divides."""
    return random_model(tiny_config("qwen3", intermediate_size=128, num_hidden_layers=3))


@pytest.fixture(scope="module", params=["emulator", GPU])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=[(4, 1), (2, 5), (2, 18)], ids=["4 with tags", "2 with counters", "2 wide"])
def engine(request, model, device):
    ranks, rows = request.param
    engine = split(model, device, ranks, rows=rows, passes=[Schedule(remote_schedulers=2)])
    assert engine.decoder.layout.remote_schedulers == (2 if rows > 1 else 0)
    return engine


def test_every_rank_gives_the_one_rank_logits_and_the_same_bits_again(engine, model):
    sequences, logits = generate_and_replay(engine, model, steps=3)
    assert relative_error(logits, engine_for(model, "cpu", rows=engine.rows).logits(sequences, prefilled=20)) < 0.02
    assert torch.equal(logits, engine.logits(sequences, prefilled=20))
    kernel = engine.decoder
    for memory in kernel.memories:
        assert torch.equal(memory[kernel.layout.result_buffers()[0]].cpu(), logits[:, -1])


def test_all_ranks_end_on_the_step_at_which_one_is_cancelled(engine):
    def start(wanted):
        return [row._replace(sampling=Sampling(1.0, seed=3)) for row in engine.start([PROMPT], [wanted])]

    (cut, *_) = engine.decoder.generate(start(120), (), lambda made: False)
    assert cut and not engine.decoder.cancel[1:].any()
    assert len(cut) < 120 or engine.device == "cuda"  # which may be done before the host looks
    assert engine.decoder.generate(start(len(cut)), ())[0] == cut


def test_a_fault_in_one_rank_gives_no_token_in_any_and_the_next_request_works(model):
    engine = split(model, "emulator", 2, rows=5, passes=[Schedule(remote_schedulers=2)])
    kernel, expected = engine.decoder, engine.generate([PROMPT], [1])
    kernel.counters[kernel.layout.counters * COUNTER_PITCH] -= 1  # the second rank's first event
    seen = []
    with pytest.raises(KernelError, match="of rank 1 waited for the event @gather"):
        engine.generate([PROMPT], [2], listener=lambda made: not seen.extend(made[0]))
    kernel.faults[1 + kernel.layout.workers] = 1  # it gives up so soon that the first rank waits for nothing
    with pytest.raises(KernelError):
        engine.generate([PROMPT], [2], listener=lambda made: not seen.extend(made[0]))
    assert not seen and engine.generate([PROMPT], [1]) == expected


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "whole"),
    [
        ("gpt2", {"n_head": 4}, 2, set()),
        ("gpt_neox", {"head_dim": 16}, 4, set()),
        ("gemma2", {"num_key_value_heads": 1}, 2, set()),
        ("qwen2", {"intermediate_size": 104}, 2, {"gate_proj", "up_proj", "down_proj"}),
        ("olmo2", {"head_dim": 16}, 2, {"q_proj", "k_proj", "v_proj", "o_proj"}),  # a norm spans all heads
    ],
)
def test_what_can_be_split_is_and_the_rest_stays_whole(family, changes, ranks, whole):
    model = random_model(tiny_config(family, **{"intermediate_size": 128} | changes), eager=True)
    engine = split(model, "cpu", ranks)
    assert whole_weights(engine) == whole
    assert_correct(engine, model, steps=3)
    pipeline.run_passes(engine.fused.clone(), pipeline.passes_up_to("sched"))


def test_experts_are_split_by_their_width_and_never_read_whole(device, tmp_path, monkeypatch):
    model = random_model(tiny_config("qwen3_moe", num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32))
    model.save_pretrained(tmp_path)
    assert b"experts.7.up_proj.weight" in (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.delattr(Stacked, "whole")
    engine = split(tmp_path, device, 2)
    assert whole_weights(engine) == {"gate"}
    assert_follows_but_for_near_ties(model, *generate_and_replay(engine, model, prompt_length=40, steps=6))


def test_ranks_group_their_shares_of_the_experts(device):
    model = random_model(tiny_config("mixtral", num_local_experts=4, intermediate_size=128, num_hidden_layers=1))
    wide, alone = (split(model, device, 2, rows=rows) for rows in (18, 1))
    assert "grouped_experts" in str(wide.decoder.layout.function)
    sequences = [[row + 1] for row in range(18)]
    assert torch.equal(wide.logits(sequences)[-1:], alone.logits(sequences[-1:]))


def test_packed_shards_give_the_same_bits(model):
    plain, packed = (split(model, "cpu", 4, passes=[EncodeWeights(kind)]) for kind in ("bf16", "packed"))
    assert torch.equal(plain.logits([PROMPT]), packed.logits([PROMPT]))


def mlps():
    torch.manual_seed(0)
    shapes = {"up.weight": (64, 32), "down.weight": (32, 64)}
    weights = {f"{n}.{name}": torch.randn(shape).bfloat16() / 8 for n in range(4) for name, shape in shapes.items()}
    return stack_of_mlps(layers=4, rows=2, width=32, inner=64, last="tanh"), weights, torch.randn(2, 32).bfloat16()


def test_sharded_ir_prints_parses_and_runs_at_every_level(device):
    module, weights, x = mlps()
    expected = mpk.load(module, weights, "cpu")(x)
    mpk.run_pipeline(module, "mpk-shard{ranks=4}")
    for stage in pipeline.STAGES:
        module = program.parse(str(pipeline.run_passes(module, pipeline.passes_up_to(stage))))
        assert relative_error(y := mpk.load(module, weights, "cpu")(x), expected) < 0.02
    function, state = program.entry_of(module), State(weights, torch.device("cpu"), 1, 1, ranks=Ranks(4))
    assert all(torch.equal(TaskInterpreter(function, state, seed)(x)[0], y) for seed in range(3))
    # A layer's only all-reduce reuses its buffer at once, which takes a remote scheduler even with tags.
    assert sched.schedule_of(function).tagged and sched.schedule_of(function).schedulers
    run = mpk.load(module, weights, device)
    first, *others = (run(x).cpu() for _ in range(4))
    assert relative_error(first, expected) < 0.02 and all(torch.equal(first, other) for other in others)


def test_bad_programs_and_options_are_refused():
    module, _, _ = mlps()
    with pytest.raises(mpk.Error, match="ranks must be an integer from 1 to 8, not 0"):
        mpk.run_pipeline(module, [Shard(0)])
    with pytest.raises(mpk.Error, match="runs once, before mpk-fuse"):
        mpk.run_pipeline(module, ["mpk-fuse", Shard(2)])
    mpk.run_pipeline(module, [Shard(2), "mpk-pipeline"])
    program.entry_of(module).attributes["mpk.ranks"] = IntegerAttr(3, i64)
    with pytest.raises(mpk.Error, match="a multiple of 8 columns for each rank"):
        program.verify(module)
