"""What ops in the tile language compute, what they read, and how their faults are reported."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, bf16
from xdsl.ir import Block, Region

import mpk
from mpk.dialects import program, task
from mpk.dialects.types import DYNAMIC, tensor_type
from mpk.frontend.language import parser
from mpk.frontend.language.lower import build
from mpk.passes import pipeline
from support import FEW_SMS

GEGLU = """
def geglu(x, g):
    half = width(x) / 2  # a number
    gate = x[:half]
    return 0.5 * gate * (1 + erf(gate / sqrt(2))) * x[half:] * g[-half:]
"""
SOFTMAX = "def softmax(x, g): e = exp(x * g - max(x * g)) return e / sum(e)"
PROGRAMS = {
    GEGLU: lambda x, g: F.gelu(x[:, :16]) * x[:, 16:] * g[:, 16:],
    SOFTMAX: lambda x, g: (x * g).softmax(-1),
    "def norm(x, g):\r\n x = x - mean(x)\r\n return x * rsqrt(mean(x ** 2) + 1e-5) * g": lambda x, g: (
        F.layer_norm(x, [32]) * g
    ),
    "\ufeffdef order(x, g): return -x ** 2 - g - 2 ** -1 / 4 * -g ** 3": lambda x, g: -(x**2) - g + 0.125 * g**3,
    "def pick(x, g): return where(lt(x, g), maximum(x, -1), g) * le(x, 1)": lambda x, g: (
        torch.where(x < g, x.clamp(min=-1), g) * (x <= 1)
    ),
    "def turn(x, g): return rotate_half(x) + sum(sum(g)) + mean(3)": lambda x, g: (
        torch.cat([-x[:, 16:], x[:, :16]], 1) + g.sum(1, keepdim=True) + 3
    ),
}


def operands():
    return torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0)).bfloat16().float().unbind()


def as_module(*sources):
    block = Block(arg_types=[tensor_type([DYNAMIC, 32], bf16)] * 2)
    results = []
    for source in sources:
        block.add_ops(ops := build(source, list(block.args)))
        results += ops[-1].results
    block.add_op(func.ReturnOp(*results))
    function = func.FuncOp("main", (block.arg_types, [value.type for value in results]), Region(block))
    FEW_SMS.attach(module := ModuleOp([function]))
    return program.parse(str(module))


@pytest.mark.parametrize("source", PROGRAMS, ids=range(len(PROGRAMS)))
def test_eager_values_and_gradients(source):
    inputs = [x.requires_grad_() for x in operands()]
    ours, expected = mpk.custom_op(source)(*inputs), PROGRAMS[source](*inputs)
    torch.testing.assert_close(ours, expected)
    gradients = [torch.autograd.grad(y.sin().sum(), inputs) for y in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_values(device):
    inputs, module = [x[:1] for x in operands()], as_module(*PROGRAMS)
    if device == "cuda":
        module.attributes.clear()
    results = mpk.load(module, device=device)(*(x.bfloat16() for x in inputs))
    for result, reference in zip(results, PROGRAMS.values(), strict=True):
        torch.testing.assert_close(result.cpu(), reference(*inputs).bfloat16())


def test_a_task_reads_only_the_slices():
    module = pipeline.run_passes(as_module(GEGLU), pipeline.passes_up_to("sched"))
    (grid,) = task.grids_in(program.entry_of(module))
    reads = [(view.at.data.eval([0, 0], [0])[1], view.sizes[1]) for view in grid.views if not view.writes]
    assert sorted(reads) == [(0, 16), (16, 16), (16, 16)]


def test_tracing_keeps_the_op_whole():
    exported = torch.export.export(mpk.custom_op(SOFTMAX), operands(), strict=False)
    (call,) = (node for node in exported.graph.nodes if node.op == "call_function")
    assert (call.target, call.args[1]) == (torch.ops.mpk.custom.default, SOFTMAX)


@pytest.mark.parametrize(
    ("body", "column", "message"),
    [
        ("return x + g +", 15, "but found the end"),
        ("return x $ g", 10, r"'\$' is not part"),
        ("return x + g + y", 16, "'y' is not defined"),
        ("return g + gelu(x)", 12, "unknown function 'gelu'"),
        ("return exp(x, g)", 8, "takes 1 argument, not 2"),
        ("y = x * g return y[:4]", 18, "only operands"),
        ("return g * x[:33]", 12, "outside its 32 columns"),
        ("return g * x[:16]", 10, r"'g' has shape \[\?, 32\] here, which does not broadcast"),
        ("return g * x[:width(x) / 3]", 12, "whole number, not 10.6"),
        ("return x ** g", 10, "not a tensor"),
        ("return x * g ** 99", 14, "from 1 to 8"),
        ("return x * g * (1 / 0)", 19, "outside float32"),
        ("return " + "(" * 3000 + "x * g" + ")" * 3000, 41, "at most 32 deep"),
        ("return g * " + "-" * 3000 + "x", 45, "at most 32 deep"),
        ("return g" + "+x" * 3000, 1033, "at most 512 operations"),
        ("return x * g" + " " * 9000, 8180, "at most 8192 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_point_at_their_cause(body, column, message):
    with pytest.raises(mpk.Error, match=f"line 2, column {column}: .*{message}"):
        mpk.custom_op(f"def f(x, g):\n{body}")(*operands())


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: mpk.custom_op(None), "is a string"),
        (lambda: mpk.custom_op("def f(x, x): return x"), "two operands"),
        (lambda: mpk.custom_op("def f(x, y): return x * width(y)"), "'y' are never used"),
        (lambda: mpk.custom_op("def f(a, b, c, d, e, f, g, h, i): return a"), "at most 8 operands"),
        (lambda: mpk.custom_op(SOFTMAX)(torch.ones(2, 4)), r"takes \(x, g\), but got 1"),
        (lambda: mpk.custom_op(SOFTMAX)(torch.ones(2, 4), 2.0), "tensors of floats"),
        (lambda: mpk.custom_op(SOFTMAX)(torch.ones(2, 4), torch.ones(3, 4)), "do not broadcast"),
        (lambda: mpk.custom_op("def f(x): return mean(x)")(torch.ones(2, 0)), "mean needs a column"),
        (lambda: mpk.custom_op("def f(x): return max(x)")(torch.ones(2, 0)), "max needs a column"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(mpk.Error, match=message):
        misuse()


def test_mutated_programs_give_valid_ir_or_an_error_with_its_place():
    chance, accepted = random.Random(0), 0
    programs = [re.findall(r"\w+|\*\*|.", source, re.DOTALL) for source in PROGRAMS]
    odd = ["1e999", "1e-999", "0", "9" * 400, "\0", "é", "\ud800", "\t", "#", '"', "[:]", "\r", ".", *parser.ARITIES]
    for _ in range(3000):
        words = list(chance.choice(programs))
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(words))
            new = [chance.choice(chance.choice([words, odd]))] * chance.choice([0, 1, 1, 1, 2, 50])
            words[at : at + chance.randint(0, 2)] = new
        source = "".join(words)
        try:
            as_module(source)
            accepted += 1
        except mpk.Error as error:
            place = re.fullmatch(r"custom op, line (\d+), column (\d+): .+\n.*\n +\^", str(error))
            assert place and str(error).encode(), f"{source!r} gave {error}"
            assert int(place[2]) <= len(source.split("\n")[int(place[1]) - 1]) + 1
    assert 100 < accepted < 1000
