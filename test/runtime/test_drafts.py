"""Drafts change how many steps an answer takes, and none of its tokens."""

import random

import pytest
import torch
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from mpk.common.errors import KernelError
from mpk.dialects.target import Target
from mpk.passes.tensor.draft_ngrams import DraftNgrams
from mpk.passes.tensor.encode_weights import EncodeWeights
from mpk.runtime.distributed.ranks import Ranks
from mpk.runtime.interpret.decoding import look_up
from mpk.runtime.interpret.sampling import GREEDY, Sampling
from support import FEW_SMS, engine_for, published_config, random_model, random_tokens, tiny_config

DRAFT = DraftNgrams(3, longest=2)
SAMPLINGS = [GREEDY, Sampling(1.0, seed=1), Sampling(0.7, 20, 0.9, seed=2)]


@pytest.mark.parametrize("longest", [1, 2, 4])
def test_drafts_are_those_of_transformers_and_then_repeat(longest):
    chance, found = random.Random(longest), 0
    theirs = PromptLookupCandidateGenerator(torch.tensor([99]), 5, longest, max_length=1000)
    for _ in range(300):
        tokens = chance.choices(range(chance.randint(2, 12)), k=chance.randint(1, 30))
        expected = theirs.get_candidates(torch.tensor([tokens]))[0][0, len(tokens) :].tolist()
        assert look_up(tokens, 5, longest) == (expected * 5)[:5], tokens
        found += bool(expected)
    assert 100 < found < 300


def histories(row, answer, vocabulary):
    """With these, drafts are all right, all wrong, right by turns, and missing."""
    text = [row.token, *answer]
    wrong = [
        each
        for at in range(len(text) - 1)
        for each in (*text[max(at - 1, 0) : at + 1], (text[at + 1] + 1) % vocabulary)
    ]
    return {"right": text, "wrong": wrong, "mixed": [*text[:3], *wrong[8:14], *text[5:]], "none": []}


def steps_for(row, answer, draft):
    made, steps = 0, 0
    while made < len(answer):
        drafts = look_up([*row.history, row.token, *answer[:made]], draft.tokens, draft.longest)
        right = next((n for n, (a, b) in enumerate(zip(drafts, answer[made:], strict=False)) if a != b), len(drafts))
        made, steps = made + 1 + right, steps + 1
    return steps


def assert_same_tokens(engine, rows, stops=(), draft=DRAFT):
    """Gives the steps that each kind of history took."""
    expected, steps = engine.decode(rows, stops)[: len(rows)], {}
    planted = [histories(row, answer, engine.vocabulary) for row, answer in zip(rows, expected, strict=True)]
    for kind in planted[0]:
        drafted = [row._replace(history=own[kind]) for row, own in zip(rows, planted, strict=True)]
        assert engine.decode(drafted, stops) == expected, kind
        steps[kind] = engine.steps_so_far(expected)
        assert steps[kind] == [steps_for(*each, draft) for each in zip(drafted, expected, strict=True)], kind
    return steps


@pytest.fixture(scope="module", params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def started(request):
    model = random_model(tiny_config("qwen3"))
    engine = engine_for(model, request.param, rows=3, draft=DRAFT, target=None if request.param == "cuda" else FEW_SMS)
    rows = engine.start([random_tokens(model, length, seed=length) for length in (58, 1, 12)], [12, 12, 9])
    return engine, [row._replace(sampling=sampling) for row, sampling in zip(rows, SAMPLINGS, strict=True)]


def test_the_tokens_are_those_of_plain_decoding(started):
    steps = assert_same_tokens(*started)
    assert steps["right"][1:] == [3, 3] and steps["wrong"][1:] == [12, 9] and 3 < steps["mixed"][1] < 12


def test_an_accepted_run_ends_at_a_stop_token(started):
    engine, (row, sampled, _) = started
    stop = engine.decode([row, sampled], ())[1][5]
    assert assert_same_tokens(engine, [row._replace(wanted=3), sampled], [stop])["right"][1] == 2


def test_decoding_goes_on_after_a_cancel(started):
    engine, (_, row, _) = started
    row, made = row._replace(slot=0, wanted=10), []
    expected = engine.decode([row], ())[0]
    history = histories(row, expected, engine.vocabulary)["mixed"]
    while len(made) < len(expected):
        text = [*history, row.token, *made]
        now = row._replace(token=text[-1], position=len(made), wanted=row.wanted - len(made), history=text[:-1])
        made += engine.decode([now], (), lambda _: False)[0]
    assert made == expected


@pytest.mark.parametrize("started", ["emulator"], indirect=True)
def test_a_lost_signal_gives_no_token_and_the_next_launch_works(started):
    engine, rows = started
    drafted, heard = [row._replace(history=[]) for row in rows], []
    expected = engine.decode(drafted, ())
    engine._drafters[3].counters[0] -= 1
    with pytest.raises(KernelError, match="waited for the event @gather"):
        engine.decode(drafted, (), lambda made: heard.extend(map(len, made)) or True)
    assert not any(heard) and engine.decode(drafted, ()) == expected


CASES = {
    "a window, on an A100": ("gemma2", {"sliding_window": 12}, {"target": Target(80, 4, 163 * 1024)}),
    "int4, in a wide step": (
        "llama",
        {"intermediate_size": 128},
        {"passes": [EncodeWeights("int4")], "draft": DraftNgrams(19)},
    ),
    "experts, and one draft": ("mixtral", {"num_local_experts": 4}, {"draft": DraftNgrams(1)}),
    "two ranks": ("llama", {}, {"ranks": Ranks(2)}),
}


@pytest.mark.parametrize(("family", "changes", "options"), CASES.values(), ids=CASES)
def test_other_kernels_give_their_own_tokens_too(family, changes, options):
    model, options = random_model(tiny_config(family, **changes)), {"target": FEW_SMS, "draft": DRAFT} | options
    engine = engine_for(model, "emulator", **options)
    (row,) = engine.start([[5]], [16 if "sliding_window" in changes else 7])
    steps = assert_same_tokens(engine, [row._replace(sampling=SAMPLINGS[1])], draft=options["draft"])
    assert steps["right"] < steps["wrong"]


@pytest.mark.soak
@pytest.mark.parametrize("sampling", SAMPLINGS[:2], ids=["greedy", "sampled"])
def test_10_000_tokens_of_a_real_shape(sampling):
    model, draft = random_model(published_config("qwen3-0.6b"), device="cuda"), DraftNgrams()
    engine = engine_for(model, "cuda", context=4096, draft=draft)
    for seed in range(4):
        (row,) = engine.start([random_tokens(model, 500, seed=seed)], [2500])
        assert_same_tokens(engine, [row._replace(sampling=sampling)], draft=draft)
