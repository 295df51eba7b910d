"""Casts and signed zeros, where a result that is close to eager's is not enough."""

import pytest
import torch

import mpk
from mpk.modules.backend import backend

DEVICES = ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def compiled(how, function, inputs, device):
    torch._dynamo.reset()
    if how == "mpk":
        return mpk.compile(function, inputs, device)
    return torch.compile(function, backend=backend, options={"device": device})


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert torch.equal(actual.signbit(), expected.signbit())


def casts(x, narrow):
    assigned = torch.zeros_like(narrow)
    assigned[:] = x
    rows = [
        x - x.bfloat16().float(),
        (x * 2**15).half().float(),
        x.half().bfloat16().float() - x,
        (narrow.float() * 0.7).bfloat16().float() - narrow,
        assigned - x,
        x.type_as(narrow) - x,
        (x.abs() * 2**13).sum(0, dtype=torch.float16).float().expand_as(x),
    ]
    return torch.cat(rows)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["mpk", "torch"])
def test_a_written_cast_rounds(how, device):
    x = torch.linspace(-5, 5, 16).view(2, 8)
    inputs = x, x.bfloat16()
    assert_same_bits(compiled(how, casts, inputs, device)(*inputs), casts(*inputs))


def test_the_search_keeps_a_cast():
    def remainder(x):
        return x * 2 - x.bfloat16().float() * 2

    x = torch.linspace(-5, 5, 16).view(2, 8)
    assert_same_bits(mpk.superoptimize(remainder, x, "cpu", budget=1)(x), remainder(x))


@pytest.mark.parametrize("dynamic", [None, True, False])
def test_torch_compile_tells_zeros_apart(dynamic):
    torch._dynamo.reset()
    x, fast = torch.ones(8), torch.compile(lambda x, scale: x * scale, backend=backend, dynamic=dynamic)
    for scale in (0.0, -0.0, 1.0, 0.0, -0.0):
        assert_same_bits(fast(x, scale), x * scale)


def test_the_other_zero_is_another_argument():
    fast = mpk.compile(torch.mul, (torch.ones(8), 0.0), "cpu")
    with pytest.raises(mpk.Error, match=r"argument 0\.0, but got -0\.0"):
        fast(torch.ones(8), -0.0)


@pytest.mark.parametrize("device", DEVICES)
def test_signs_of_zeros_and_of_negated_views(device):
    def function(x):
        return torch.cat([x.relu(), x.clamp(min=0), x.clamp(max=0), x.clamp(-0.0, 1), x * -0.0, x.abs(), -x])

    x = torch.tensor([[0.0, -0.0, 1, -2] * 16])
    fast = mpk.compile(function, x, device)
    for given in (x, torch._neg_view(x)):
        assert_same_bits(fast(given), function(given))
