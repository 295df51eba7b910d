"""Sampling, on a program whose logits the test sets."""

import math

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import mpk
from mpk.dialects import program
from mpk.dialects.target import Target
from mpk.passes import pipeline
from mpk.runtime.interpret.decoding import InterpretedDecoder, Row
from mpk.runtime.interpret.sampling import GREEDY, Sampling, sample
from mpk.runtime.launch import devices, gpu
from mpk.runtime.launch.token_loop import DecodeKernel
from mpk.runtime.state.storage import State

SMALL, REAL = 4203, 151936
PROGRAM = """
func.func @main(%tokens: tensor<?xi32>, %positions: tensor<?xi32>, %slots: tensor<?xi32>)
    -> (tensor<?xVxf32>, tensor<?xi32>) attributes {mpk.rows = ROWS} {
  %picks = mpk.weight ["picks"] : tensor<Vx32xbf16>
  %pick = mpk.gather %picks, %tokens : tensor<?x32xbf16>
  %parts = mpk.weight ["parts"] : tensor<Vx32xbf16>
  %bias = mpk.weight ["bias"] : tensor<Vxf32>
  %logits = mpk.linear %pick, %parts, %bias : tensor<?xVxf32>
  %chosen = mpk.argmax %logits : tensor<?xi32>
  func.return %logits, %chosen : tensor<?xVxf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %segments = mpk_loop.segments %batch : !mpk_loop.segments
    %logits, %likeliest = mpk_loop.call @main %segments : tensor<?xVxf32>, tensor<?xi32>
    mpk_loop.meet
    %drawn = mpk_loop.sample %batch, %logits, %likeliest : tensor<?xi32>
    %ends = mpk_loop.is_stop %drawn : tensor<?xi1>
    mpk_loop.commit %batch, %drawn, %ends
  }
}
"""
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 3.0, "top_k": 7},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.7},
]


class Fixed:
    """A decoder whose logits are `logits`, whatever the token."""

    def __init__(self, device, vocabulary):
        self.rows = 32 if device == "cuda" else len(MIXED)
        module = program.parse(PROGRAM.replace("V", str(vocabulary)).replace("ROWS", str(self.rows)))
        zeros = torch.zeros(vocabulary, 32)
        weights = {"picks": zeros, "parts": zeros, "bias": zeros[:, 0]}
        state = State(weights, devices.memory_of(device), self.rows, 4096)
        state.load(program.entry_of(module))
        (self.logits,) = (memory[0] for memory in state.tensors.values() if memory.dtype == torch.float32)
        if device == "cpu":
            self.decoder = InterpretedDecoder(program.entry_of(module), state)
        else:  # the emulator has fewer workers than rows
            (gpu.target_of(state.device) if device == "cuda" else Target(90, 3, 227 * 1024)).attach(module)
            self.decoder = DecodeKernel(pipeline.run_passes(module, [pipeline.Pipeline()]), state)

    def draw(self, logits, samplings, steps, position=0, **options):
        self.logits.copy_(logits)
        rows = [Row(0, position, slot, steps, sampling) for slot, sampling in enumerate(samplings)]
        rows += [Row(0, 0, slot, 0) for slot in range(len(rows), self.rows)]
        return self.decoder.generate(rows, **{"stop_tokens": ()} | options)[: len(samplings)]


KERNELS = [("emulator", SMALL), pytest.param(("cuda", REAL), marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=KERNELS, ids=lambda param: param[0])
def kernel(request):
    return Fixed(*request.param)


def test_on_the_cpu_logits_do_not_depend_on_the_batch(monkeypatch):
    """torch's vector and scalar code round differently, and the batch decides which of them an element meets."""
    text = PROGRAM.replace("%logits = ", "%sums = ").replace(
        "%chosen =", "%logits = mpk.map silu %sums : tensor<?xVxf32>\n%chosen ="
    )
    function = program.entry_of(program.parse(text.replace("V", "23").replace("ROWS", "8")))
    torch.manual_seed(0)
    weights = {"picks": torch.randn(23, 32), "parts": torch.randn(23, 32), "bias": torch.randn(23)}
    state = State(weights, devices.memory_of("cpu"), 8, 16)
    state.load(function)
    seen, rows = [], [Row(slot, 0, slot, 1) for slot in range(8)]
    monkeypatch.setattr("mpk.runtime.interpret.decoding.sample", lambda logits, *_: seen.append(logits.tolist()) or 0)
    for batch in [rows, *([row] for row in rows)]:
        InterpretedDecoder(function, state).generate(batch, ())
    assert seen[:8] == seen[8:]


def spread_logits(fixed, deviation=3.0):
    return deviation * torch.randn(len(fixed.logits), generator=torch.Generator().manual_seed(0)) - 20


def reference(logits, temperature, top_k=0, top_p=1.0):
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1)


def assert_distributed(tokens, chances):
    counts = torch.tensor(tokens).bincount(minlength=len(chances)).double()
    assert not counts[chances == 0].any()
    # Likely tokens have a class each, and the rest are pooled in order of their chances.
    expected, order = (chances * len(tokens)).topk(int(chances.count_nonzero()))
    classes = ((expected.cumsum(0) - expected) // 10).clamp(max=len(tokens) // 10 - 2).unique(return_inverse=True)[1]
    assert classes.max() >= 2
    assert chisquare(classes.bincount(counts[order]), classes.bincount(expected)).pvalue > 1e-3


def assert_follows_transformers(fixed, settings, steps):
    logits = spread_logits(fixed)
    made = fixed.draw(logits, [Sampling(**settings, seed=seed) for seed in range(fixed.rows)], steps)
    assert_distributed([token for tokens in made for token in tokens], reference(logits, **settings))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_kernels_frequencies(kernel, settings):
    assert_follows_transformers(kernel, settings, 4096 if kernel.logits.is_cuda else 30)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_definitions_frequencies(settings):
    logits = 2 * torch.randn(300, generator=torch.Generator().manual_seed(0))
    draws = [(Sampling(**settings, seed=seed << 31), position) for seed in range(50) for position in range(80)]
    tokens = [sample(logits, int(logits.argmax()), *draw) for draw in draws]
    assert_distributed(tokens, reference(logits, **settings))


MIXED = [
    Sampling(1.0, seed=-1),
    GREEDY,
    Sampling(0.05, top_p=0.999, seed=2**64 - 2),
    Sampling(1e9, top_k=3, seed=1 << 32),
    Sampling(2.0, top_k=2000, top_p=0.8, seed=4),
    Sampling(5.0, top_p=0.5, seed=5),
    Sampling(1e-300, top_k=10**30, top_p=0.5),
    Sampling(1e300, top_p=1e-300),
]


@pytest.mark.parametrize("deviation", [0.01, 3.0, 100.0])
def test_the_kernel_draws_what_the_cpu_executor_draws(kernel, deviation):
    logits = spread_logits(kernel, deviation).bfloat16().float()  # with many ties
    assert kernel.draw(logits, MIXED, 6, 50) == Fixed("cpu", len(logits)).draw(logits, MIXED, 6, 50)


@pytest.mark.parametrize("cuts", [{"top_k": 4}, {"top_p": 0.55}, {"top_k": 6, "top_p": 0.7}], ids=str)
def test_a_cut_falls_between_close_logits(kernel, cuts):
    logits = torch.full((len(kernel.logits),), -30.0)
    logits[::601][:7] = torch.tensor([0, -0.3, -0.5, -0.5002, -0.5004, -0.5006, -0.5008])
    made = kernel.draw(logits, [Sampling(1.0, **cuts, seed=seed) for seed in range(8)], 5)
    kept = reference(logits, 1.0, **cuts).nonzero().flatten().tolist()
    assert sorted({token for tokens in made for token in tokens}) == kept == [0, 601, 1202, 1803]


def test_a_seed_repeats_alone_in_any_row_and_across_launches(kernel):
    logits, own = spread_logits(kernel), Sampling(1.5, 500, 0.95, seed=7)
    (alone,) = kernel.draw(logits, [own], 6)
    assert len(set(alone)) > 3
    assert kernel.draw(logits, [*MIXED[:5], own], 6)[-1] == alone
    assert kernel.draw(logits, [GREEDY], 1) == [[int(logits.argmax())]]
    assert kernel.draw(logits, [GREEDY, own], 3, position=3)[1] == alone[3:]
    assert kernel.draw(logits, [Sampling(1.5, 500, 0.95, seed=8)], 6) != [alone]
    assert kernel.draw(logits, [own, own], 6, stop_tokens=[alone[2]]) == [alone[: alone.index(alone[2]) + 1]] * 2


def test_cancelled_rows_keep_their_tokens(kernel):
    logits = spread_logits(kernel)
    made = kernel.draw(logits, MIXED, 4096, listener=lambda made: not made[0])
    lengths = [len(tokens) for tokens in made]
    assert 0 < min(lengths) <= max(lengths) < 4096
    assert [tokens[:n] for tokens, n in zip(kernel.draw(logits, MIXED, max(lengths)), lengths, strict=True)] == made


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite(kernel, odd):
    logits = torch.full((len(kernel.logits),), odd)
    assert all(0 <= token < len(logits) for tokens in kernel.draw(logits, MIXED, 1) for token in tokens)
    assert sample(logits, 0, MIXED[0], 0) == 0
    logits[[5, -1]] = 1.0
    drawn = {token for tokens in kernel.draw(logits, MIXED, 2) for token in tokens}
    assert drawn == ({0} if odd > 0 else {5, len(logits) - 1})


@pytest.mark.parametrize(
    "name, value",
    [
        *(("temperature", value) for value in (-0.1, math.nan, math.inf, 10**400, "1", True, None)),
        *(("top_k", value) for value in (-1, 2.0)),
        *(("top_p", value) for value in (-0.1, 1.1, math.nan)),
        *(("seed", value) for value in (2**64, -(2**63) - 1, 0.5)),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(mpk.Error, match=f"{name} must be"):
        Sampling(**{name: value})
