"""Prompts in the kernel: however a request's tokens reach it, its logits are the bits of single steps."""

from contextlib import closing

import pytest
import torch
from traffic import assert_bits_of_single_steps, logits_of, requests_for, run

from mpk.dialects.target import Target
from mpk.engine.batching.request import Request
from mpk.engine.batching.scheduler import Scheduler
from mpk.engine.building import kernels
from mpk.passes.tensor.fuse import Fuse
from mpk.runtime.interpret.decoding import Row, Segment
from support import FEW_SMS, assert_correct, engine_for, random_model, random_tokens, tiny_config

PLAIN = 24
ROPES = {
    "longrope": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
    "dynamic": {"rope_type": "dynamic", "factor": 8.0},
}


@pytest.fixture(scope="module", params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch prefills on this GPU")
    return request.param


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config("qwen3"))


def engine_on(device, model, **options):
    return engine_for(model, device, target=FEW_SMS if device == "emulator" else None, **options)


@pytest.fixture(scope="module")
def single(model, device):
    return engine_on(device, model)


def test_a_prompt_may_be_cut_at_any_place(model, single):
    tokens = random_tokens(model, 31)
    (expected,) = single.logits([tokens])
    kernel = single._decoder_of(single.size_for(32))
    for cut in (0, 1, 15, 16, 17, 29):
        for layer in single.state.cache_layers():
            layer.fill_(torch.nan)
        if cut:
            single.decode([], (), None, [Segment(0, 0, tokens[:cut])])
        single.decode([Row(tokens[-1], 30, 0, 1)], (), None, [Segment(0, cut, tokens[cut:-1])])
        assert torch.equal(kernel._results()[0][0].float().cpu(), expected[-1]), cut
    assert torch.equal(single.logits([tokens], prefilled=27)[0], expected[27:])
    assert "prefiller" not in vars(single)


def test_neighbours_reuse_and_being_set_aside_change_no_bit(model, device, single):
    first = random_tokens(model, 27)
    (answer,) = single.generate([first], [9])
    prompts = [[7], first, random_tokens(model, 45, seed=1), [*first[:20], 3]]
    requests, turn = requests_for(prompts, [36, 9, 6, 3]), Request([*first, *answer, 1, 2], 2)
    requests[1].sampling = turn.sampling
    crowd = requests_for([random_tokens(model, 30, seed=2), random_tokens(model, 31, seed=3)], [22, 22])
    with closing(Scheduler(engine_on(device, model, rows=4, batching=True))) as scheduler, logits_of(scheduler) as seen:
        run(scheduler, requests)
        run(scheduler, [turn])
    assert (requests[3].reused, turn.reused) == (16, 32)
    small = engine_on(device, model, rows=4, batching=True, cache_tokens=96)
    with closing(Scheduler(small)) as scheduler, logits_of(scheduler) as more:
        run(scheduler, crowd)
        assert scheduler.set_asides and not small._saved and scheduler.pool.available == scheduler.pool.size
    assert {request for request, _ in seen | more} == {*requests, turn, *crowd}
    assert_bits_of_single_steps(single, seen | more)


@pytest.mark.parametrize("kind", ROPES)
def test_a_long_prompts_rope_leaves_the_rows_beside_it_alone(device, kind):
    lengths = {"original_max_position_embeddings" if kind == "longrope" else "max_position_embeddings": PLAIN}
    family = "phi3" if kind == "longrope" else "llama"
    model = random_model(tiny_config(family, pad_token_id=0, head_dim=16, rope_parameters=dict(ROPES[kind]), **lengths))
    prompts, counts = [[5, 6], random_tokens(model, 44), random_tokens(model, 20, seed=1)], [8, 8, 16]
    apart, together = requests_for(prompts, counts), requests_for(prompts, counts)
    with closing(Scheduler(engine_on(device, model, rows=2, batching=True))) as scheduler:
        with logits_of(scheduler) as beside:
            run(scheduler, together)
        with logits_of(scheduler) as each, pytest.MonkeyPatch.context() as patch:
            patch.setattr("mpk.engine.batching.scheduler.MAX_STEPS", 1)
            scheduler._steps = 1
            for request in apart:
                request.scope = "no reuse"
                run(scheduler, [request])
        scheduler.engine.set_page_table([scheduler.engine.pool[:4]])
        assert torch.equal(scheduler.engine.logits([prompts[1]])[0, -1], each[apart[1], 43])
    for (request, position), logits in beside.items():
        assert torch.equal(logits, each[apart[together.index(request)], position])


def test_an_unfused_model_takes_prompts_with_several_heads_in_a_task(model):
    engine, tokens = engine_on("emulator", model, passes=[Fuse(neighbours=False)]), [random_tokens(model, 20)]
    assert torch.equal(engine.logits(tokens, prefilled=18), engine.logits(tokens)[:, 18:])
    assert max(grid.count for grid in engine._decoder_of(32).layout.grids.values()) == 32


def test_the_loop_of_a_kernel_for_long_prompts_ends_each_row_in_its_turn(model, device):
    """Such a kernel keeps no count in registers while it runs a step."""
    engine, prompts = engine_on(device, model, rows=3), random_tokens(model, 3, 1)
    engine.load_kernels([144])
    rows = [Row(token, 0, slot, wanted) for slot, ((token,), wanted) in enumerate(zip(prompts, (4, 1, 4), strict=True))]
    stop = engine.decoder.generate(rows, ())[2][1:2]
    expected = engine.decoder.generate(rows, stop)
    assert list(map(len, expected)) == [4, 1, 2]
    assert engine._decoder_of(144).generate(rows, stop) == expected


def test_kernels_share_their_activations(model):
    engine = engine_on(
        "emulator",
        model,
    )
    both = engine._decoder_of(engine.size_for(32)), engine.compile()
    logits = [each.memories[0][each.layout.result_buffers()[0]] for each in both]
    assert len({each.untyped_storage().data_ptr() for each in logits}) == 1


def test_other_targets_prefill_with_torch(model):
    engine = engine_for(model, "emulator", target=Target(80, 4, 163 * 1024))
    assert_correct(engine, model, steps=2)
    assert not engine.segment_sizes and "prefiller" in vars(engine)


def test_a_kernel_for_prompts_is_built_only_when_one_needs_it(model, monkeypatch):
    built, start_building = [], kernels.start_building
    monkeypatch.setattr(kernels, "start_building", lambda *given: built.extend(given[1]) or start_building(*given))
    engine = engine_for(model, "emulator", target=FEW_SMS)
    engine.generate([[1]], [2])
    assert built == [1]
    for _ in range(2):
        engine.generate([[1, 2, 3]], [2])
    assert built == [1, 32]
