"""What tracing must not do to a module, and what it must not lose."""

import weakref

import pytest
import torch
from torch import nn

import mpk
from mpk.importer.tracing import trace

X = torch.linspace(-2, 2, 32).view(4, 8)


class Cached(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8.0)
        return x + self.table


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, 8))

    def forward(self, x):
        self.total = self.total + x
        return self.total * 2


@torch.no_grad()
def test_a_submodule_with_two_names_keeps_its_parameters():
    shared = nn.Linear(8, 8)
    module, weight = nn.Sequential(shared, nn.ReLU(), shared), shared.weight
    fast = mpk.compile(module, X, "cpu")
    assert shared.weight is weight
    torch.testing.assert_close(fast(X), module(X))


def test_a_module_that_assigns_to_itself_is_refused_and_left_as_it_was():
    accumulator, cached = Accumulator(), Cached()
    for module, name in ((accumulator, "total"), (cached, "table")):
        with pytest.raises(mpk.Error, match=f"assigns to its '{name}'"):
            mpk.compile(module, X, "cpu")
    assert accumulator.total.tolist() == [[0] * 8] * 4
    expected = cached(X)
    assert mpk.compile(cached, X, "cpu")(X).tolist() == expected.tolist()


@torch.no_grad()
def test_a_method_reads_todays_parameters():
    module = nn.Linear(8, 8)
    fast = mpk.compile(module.forward, X, "cpu")
    module.load_state_dict(nn.Linear(8, 8).state_dict(), assign=True)
    torch.testing.assert_close(fast(X), module(X))


def test_a_finalizer_that_runs_meanwhile_is_not_traced():
    seen = []

    def function(x):
        weakref.finalize(Cached(), lambda: seen.append(float(X[0, 0])))
        return x + 1

    trace(lambda x: [function(x)], [X], "it")
    assert seen == [-2]


def test_views_of_an_input_do_not_count_on_the_examples_strides():
    assert torch.equal(mpk.compile(torch.flatten, X, "cpu")(X.view(8, 4).T), X.view(8, 4).T.flatten())
    with pytest.raises(mpk.Error, match="as_strided"):
        mpk.compile(lambda x: x.contiguous().as_strided((2, 2), (1, 2)), X, "cpu")


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module[0], "scale", 2.0),
        lambda module: setattr(module[2], "normalized_shape", (4, 8)),
        lambda module: setattr(module[0], "weight", nn.Parameter(torch.eye(8))),
        lambda module: module.append(nn.ReLU()),
        lambda module: module[0].register_forward_hook(lambda _, inputs, y: 2 * y),
    ],
)
def test_any_change_that_the_trace_would_miss_is_refused(change):
    module = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8))
    module[0].scale, module[1].weight = None, module[0].weight
    fast = mpk.compile(module, X, "cpu")
    change(module)
    with pytest.raises(mpk.Error, match="changed since it was compiled"):
        fast(X)
