"""The checker accepts what is equal, and nothing else."""

import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_programs import NAMES, Example, load, passes
from torch import nn

import mpk
from mpk.dialects import program
from mpk.dialects.functions import FUNCTIONS
from mpk.passes.pipeline import run_passes
from mpk.passes.schedule.expand import Expand
from mpk.passes.tensor.encode_weights import EncodeWeights
from mpk.passes.tensor.fuse import Fuse
from mpk.passes.tensor.shard import Shard
from mpk.passes.tiling.tile import Tile
from mpk.runtime.interpret.torch_kernels import torch_function
from mpk.search.checker.compare import WANTED_BOUND, compare
from mpk.search.checker.fields import K_AT_ONCE, Field, safe_prime
from mpk.search.checker.floats import Floats
from support import import_decode_step, tiny_config

X, Y, Z = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0))


def verdict(first, second, inputs=(X, Y, Z)):
    return mpk.equivalent(first, second, inputs, seed=0)


@pytest.mark.parametrize("name", NAMES)
def test_every_pass_keeps_the_function(name):
    module, versions = load(name), {}
    for step in passes(stage="task"):
        versions[step.name] = run_passes(module, [step]).clone()
    versions["expanded"] = run_passes(module, [Expand()])
    for option in (Fuse(neighbours=False), Tile(1), Tile(9, 3), Tile(5, 2, batched=True), EncodeWeights("packed")):
        versions[str(option)] = run_passes(load(name), passes(option, stage="task"))
    for label, found in zip(versions, compare(load(name), list(versions.values())), strict=True):
        assert found and found.error_bound <= WANTED_BOUND, f"{label}: {found}"


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2"])
def test_the_pipeline_keeps_a_models_function(family):
    """Gemma's layers are of two kinds, so its loop has trips that differ."""
    two_kinds = {"sliding_window": 12, "num_hidden_layers": 4, "sliding_window_pattern": 2}
    module, _ = import_decode_step(tiny_config(family, **two_kinds if family != "gpt2" else {}), 2)
    tiled = run_passes(module.clone(), passes(stage="task"))
    others = [tiled, program.parse(re.sub(r" except_on\(.*?\)", "", str(tiled)))]
    outcomes = [found.outcome for found in compare(module, others)]
    assert outcomes == ["equivalent", "equivalent" if family == "gpt2" else "different"]


def test_a_concatenation_in_tiles_is_the_same_function():
    """Its tasks choose between the parts by comparing column numbers."""
    module = mpk.import_module(lambda x, y: torch.cat([x, y[:, :5]], 1) * 2, (X, Y))
    tiled = run_passes(module.clone(), passes(stage="task"))
    shifted = program.parse(str(tiled).replace("constant 8.0", "constant 7.0"))
    assert [found.outcome for found in compare(module, [tiled, shifted])] == ["equivalent", "different"]


def test_an_op_that_it_does_not_know_is_undecidable_and_not_searched():
    module = program.parse("""func.func @main(%x: tensor<2x8xbf16>) -> tensor<2x4xbf16> {
      %y = mpk.top_k %x : tensor<2x4xbf16>
      func.return %y : tensor<2x4xbf16>
    }""")
    assert str(mpk.equivalent(module, module)) == "cannot decide: the checker does not know mpk.top_k"
    sharded = run_passes(load("gated_mlp"), [Shard(ranks=2)])
    assert mpk.equivalent(load("gated_mlp"), sharded).outcome == "cannot decide"
    with pytest.raises(mpk.Error, match="could not check"):
        mpk.run_pipeline(module, "mpk-superoptimize")


def test_caches_may_have_heads_of_different_sizes():
    module = program.parse("""func.func @main(%a: tensor<1x1x16xbf16>, %b: tensor<1x1x32xbf16>, %at: tensor<1xi32>) {
      %small = mpk.cache ["small"] : !mpk.cache<1, 16>
      %large = mpk.cache ["large"] : !mpk.cache<1, 32>
      %y = mpk.attention %a, %a, %a, %small, %at, %at scale(1.0) : tensor<1x1x16xbf16>
      %z = mpk.attention %b, %b, %b, %large, %at, %at scale(1.0) : tensor<1x1x32xbf16>
      func.return
    }""")
    assert mpk.equivalent(module, module)


def softmax_by_hand(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def variance(x):
    return ((x - x.mean(-1, keepdim=True)) ** 2).mean(-1)


@pytest.mark.parametrize(
    "first, second, outcome",
    [
        (lambda x, y, z: (x + y) @ z, lambda x, y, z: x @ z + y @ z, "equivalent"),
        (lambda x, y, z: (x @ y).T, lambda x, y, z: y.T @ x.T, "equivalent"),
        (lambda x, y, z: x / 3, lambda x, y, z: x * (1 / 3), "equivalent"),
        (lambda x, y, z: x / (y * y + 1).sqrt(), lambda x, y, z: x * (1 + y * y).rsqrt(), "equivalent"),
        (lambda x, y, z: x.tanh() * (y + z), lambda x, y, z: z * x.tanh() + x.tanh() * y, "equivalent"),
        (lambda x, y, z: F.silu(x), lambda x, y, z: x / (1 + (-x).exp()), "equivalent"),
        (lambda x, y, z: (x / 64).exp() * (y / 64).exp(), lambda x, y, z: ((x + y) / 64).exp(), "equivalent"),
        (lambda x, y, z: softmax_by_hand(x), lambda x, y, z: x.softmax(-1), "equivalent"),
        (lambda x, y, z: x.softmax(-1), lambda x, y, z: softmax_by_hand(x), "unstable"),
        (lambda x, y, z: variance(x), lambda x, y, z: (x * x).mean(-1) - x.mean(-1) ** 2, "unstable"),
        (lambda x, y, z: x @ y, lambda x, y, z: y @ x, "different"),
        (lambda x, y, z: x, lambda x, y, z: x * (1 + 2**-20), "different"),
        (lambda x, y, z: (x + y).exp(), lambda x, y, z: x.exp() + y.exp(), "different"),
        (lambda x, y, z: F.rms_norm(x, [8], eps=1e-6), lambda x, y, z: F.rms_norm(x, [8], eps=1e-5), "different"),
        (lambda x, y, z: x.sum(0), lambda x, y, z: x.sum(0, keepdim=True), "different"),
        (lambda x, y, z: x.relu(), lambda x, y, z: x.relu().relu(), "cannot decide"),
        (lambda x, y, z: x.abs(), lambda x, y, z: (x * x).sqrt(), "cannot decide"),
        (lambda x, y, z: x.clamp(max=1e9), lambda x, y, z: x + 0, "cannot decide"),
        (lambda x, y, z: x / (y - y), lambda x, y, z: x / (z - z), "cannot decide"),
        (lambda x, y, z: x.sort().values, lambda x, y, z: x.sort().values, "cannot decide"),
    ],
)
def test_verdicts(first, second, outcome):
    found = verdict(first, second)
    assert (found.outcome, bool(found)) == (outcome, outcome == "equivalent"), found
    assert (found.error_bound is not None) == bool(found)


def test_weights_of_modules_are_matched_by_value():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    assert verdict(first, nn.Sequential(first), X)
    assert verdict(first, second, X).outcome == "different"


def test_a_lossy_encoding_is_another_function():
    (found,) = compare(load("chain"), [run_passes(load("chain"), [EncodeWeights("int4")])])
    assert found.outcome == "different"


def test_the_bound_counts_the_degree():
    found = verdict(lambda x, y, z: x * y * z, lambda x, y, z: z * y * x)
    assert found.error_bound == pytest.approx(6 / 2**30)


def test_products_are_exact_at_the_largest_residues():
    field, terms = Field(safe_prime(1), 1), 2 * K_AT_ONCE + 1
    assert field.dot(*np.full((2, 1, terms), field.prime - 1)).item() == terms


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_functions_in_floating_point_are_torchs(name):
    operands = [X.abs(), Y, Z][: FUNCTIONS[name].arity]
    ours = Floats(rounding=True).apply(name, *(x.numpy() for x in operands))
    torch.testing.assert_close(torch.from_numpy(ours), torch_function(name)(*operands))


@pytest.mark.parametrize("bad", [{"first": 3}, {"seed": -1}, {"example_inputs": None}, {"second": "missing.mlir"}])
def test_bad_arguments(bad):
    with pytest.raises(mpk.Error):
        mpk.equivalent(**{"first": torch.neg, "second": torch.neg, "example_inputs": (X,)} | bad)


SQUARES = """
func.func @main(%x: tensor<8x8xbf16>, %y: tensor<8x8xbf16>) -> tensor<8x8xbf16> {
  %u = mpk.weight ["u"] : tensor<8x8xbf16>
  %v = mpk.weight ["v"] : tensor<8x8xbf16>
  %w = mpk.weight ["w"] : tensor<8x8xbf16>
  %a = mpk.linear %x, %u : tensor<8x8xbf16>
  %b = mpk.linear %y, %v : tensor<8x8xbf16>
  %left = mpk.strided %a sizes([8, 8]) strides([8, 1]) offset(0) : tensor<1x8x8xbf16>
  %right = mpk.strided %b sizes([8, 8]) strides([1, 8]) offset(0) : tensor<1x8x8xbf16>
  %c = mpk.matmul %left, %right : tensor<8x8xbf16>
  %rows = mpk.strided %c sizes([8, 8]) strides([8, 1]) offset(0) : tensor<8x8xbf16>
  %means = mpk.mean %rows : tensor<8x1xf32>
  %columns = mpk.strided %b sizes([8, 8]) strides([1, 8]) offset(0) : tensor<8x8xbf16>
  %sums = mpk.sum %columns : tensor<8x1xf32>
  %d = mpk.map sub %c, %means : tensor<8x8xbf16>
  %e = mpk.map add %d, %sums : tensor<8x8xbf16>
  %f = mpk.linear %e, %w : tensor<8x8xbf16>
  func.return %f : tensor<8x8xbf16>
}"""
FAULTS = {
    "a transposed operand": [
        (r"(mpk\.weight \[[^]]*\]) (?=first|:)", r"\1 transposed "),
        (r"(mpk\.(?:matmul|linear)) (%\w+), (%\w+) :", r"\1 \3, \2 :"),
    ],
    "a wrong axis": [
        (r"strides\(\[(\d+), (\d+)\]\)", r"strides([\2, \1])"),
        (r"(-> \(.*)d0(.*)d1", r"\1d1\2d0"),
        (r"(-> \(.*)d1(.*)d2", r"\1d2\2d1"),
    ],
    "a dropped term": [
        (r"map (?:add|sub|mul) (%\w+), %\w+", r"map cast \1"),
        (r"map (?:add|sub|mul) %\w+, (%\w+)", r"map cast \1"),
        (r"terms\((\d+)\)", lambda match: f"terms({int(match[1]) - 1})"),
    ],
    "a shifted tile": [
        (r"\(d0 \* (\d+)\)", lambda match: f"(d0 * {int(match[1]) - 4})"),
        (r"\(s0, ", "(0, "),
        (r"start\((\d+)\)", lambda match: f"start({abs(int(match[1]) - 4)})"),
    ],
}


def variants_of(text):
    """Each fault, in each place where it fits, if the verifier lets it pass."""
    for kind, (pattern, replacement) in ((kind, rule) for kind, rules in FAULTS.items() for rule in rules):
        for match in re.finditer(pattern, text):
            yield kind, text[: match.start()] + re.sub(pattern, replacement, text[match.start() :], count=1)


def test_every_wrong_variant_is_rejected():
    """torch's interpreters say which variants are wrong, since a few faults change nothing."""
    rejected = dict.fromkeys(FAULTS, 0)
    for original in (program.parse(SQUARES), *(load(name) for name in NAMES if name != "argmax")):
        tiled = [run_passes(original.clone(), passes(Tile(4, 2, way), stage="task")) for way in (False, True)]
        variants = sorted({variant for module in (original, *tiled) for variant in variants_of(str(module))})
        example, wrong = Example(original), []
        example.calls = example.calls[:2]
        expected = example.interpret(original)[0].float()
        for kind, text in random.Random(0).sample(
            variants, min(len(variants), 56 if len(str(original)) < 2000 else 12)
        ):
            try:
                actual = example.interpret(module := program.parse(text))[0].float()
            except (mpk.Error, RuntimeError, LookupError, ArithmeticError, ValueError):  # it does not even run
                continue
            if not (actual - expected).norm() <= 0.05 * expected.norm():
                wrong.append((kind, module))
        *others, first, second = compare(original, [*(module for _, module in wrong), *tiled])
        assert first and second
        for (kind, module), found in zip(wrong, others, strict=True):
            assert not found, f"{kind}: {module}"
            rejected[kind] += found.outcome == "different"
    assert sum(rejected.values()) >= 200 and min(rejected.values()) >= 10, rejected
