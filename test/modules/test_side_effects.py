"""What tracing must not do to a module, and what it must not lose."""

import functools
import re
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import mpk
from mpk.frontend.aten.tracing import trace
from support import tiny_config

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


SCALE = 2.0
SETTINGS = {"shift": [1.0]}


@dataclass(slots=True)
class Slotted:
    power: int = 1


def helper(x, *, gain=1.0):
    return x * SCALE * gain + SETTINGS["shift"][0]


class Settings(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.linear, self.log = nn.Linear(8, 8), []
        self.config = SimpleNamespace(inner=SimpleNamespace(scale=2.0, zero=0.0), step=0)
        self.factors, self.table, self.slotted, self.array = [1.0, 2.0], {"a": 1.0, "b": 2.0}, Slotted(), np.ones(8)
        self.hook = self.linear.register_forward_hook(lambda _, inputs, y: y + 1)

    @property
    def scale(self):
        return self.config.inner.scale

    @torch.no_grad()
    def forward(self, x):
        y = helper(self.linear(x)) * self.scale * self.factors[-1] * next(iter(self.table.values())) + self.offset
        y = y**self.slotted.power * float(self.array[0]) + F.relu(x) * self.config.inner.zero
        return y * 2 if hasattr(self, "doubled") else y


def swap_hook(module, _):
    module.hook.remove()
    module.linear.register_forward_hook(lambda _, inputs, y: y + 2)


CHANGES = {
    "config.inner.scale": lambda module, _: setattr(module.config.inner, "scale", 3.0),
    "config.inner.zero": lambda module, _: setattr(module.config.inner, "zero", -0.0),
    "factors": lambda module, _: module.factors.reverse(),
    "table['a']": lambda module, _: module.table.update(a=3.0),
    "table": lambda module, _: module.table.update(a=module.table.pop("a")),
    "slotted.power": lambda module, _: setattr(module.slotted, "power", 2),
    "array": lambda module, _: module.array.fill(2),
    "doubled": lambda module, _: setattr(module, "doubled", True),
    "linear.forward": lambda module, _: setattr(module.linear, "forward", torch.neg),
    "linear._forward_hooks": swap_hook,
    "_global_forward_hooks": lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, print),
    "Settings.offset": lambda _, patch: patch.setattr(Settings, "offset", 1.0),
    "SCALE": lambda _, patch: patch.setitem(globals(), "SCALE", 3.0),
    "SETTINGS['shift']": lambda _, patch: patch.setitem(SETTINGS, "shift", [2.0]),
    "['gain']": lambda _, patch: patch.setitem(helper.__kwdefaults__, "gain", 2.0),
    "functional.relu": lambda _, patch: patch.setattr(F, "relu", torch.tanh),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_at_any_depth_is_named(path, monkeypatch):
    module = Settings()
    fast = mpk.compile(module, X, "cpu")
    torch.testing.assert_close(fast(X), module(X))
    CHANGES[path](module, monkeypatch)
    with pytest.raises(mpk.Error, match=re.escape(path) + r"(\[\d+\])?' has changed"):
        fast(X)


def test_a_transformers_config_is_watched_whole():
    module = transformers.LlamaModel(tiny_config("llama", num_hidden_layers=1, use_cache=False)).eval()
    fast = mpk.compile(module, ids := torch.tensor([[1, 2]]), "cpu")
    torch.testing.assert_close(dict(fast(ids)), dict(module(ids)))
    module.config.is_causal = False
    with pytest.raises(mpk.Error, match=r"'config\.is_causal' has changed"):
        fast(ids)


def test_what_the_code_never_reads_may_change():
    module = Settings()
    module.fast = mpk.compile(module, X, "cpu")
    module.log.append("a line")
    module.config.step += 1
    module.config.inner.scale = float("2")
    torch.testing.assert_close(module.fast(X), module(X))


def test_a_functions_closure_and_arguments_are_watched():
    def function(x, options):
        return module(x) * scale * getattr(options, "".join("gain"))

    module, scale, options = nn.Linear(8, 8), 2.0, SimpleNamespace(gain=1.0)
    fast = mpk.compile(function, (X, options), "cpu")
    module.load_state_dict(nn.Linear(8, 8).state_dict())
    torch.testing.assert_close(fast(X, options), function(X, options))
    options.gain = 2.0
    with pytest.raises(mpk.Error, match=r"\.gain' has changed"):
        fast(X, options)
    options.gain, scale = 1.0, 3.0
    with pytest.raises(mpk.Error, match="'scale' has changed"):
        fast(X, options)
    scale = 2.0
    module.load_state_dict(nn.Linear(8, 8).state_dict(), assign=True)
    with pytest.raises(mpk.Error, match=r"'module\.weight' has changed"):
        fast(X, options)


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: lambda x: module(x)])
def test_tracing_leaves_nothing_in_a_cache(wrap):
    class Tables(nn.Module):
        def forward(self, x):
            if len(x) not in self.tables:
                self.tables[len(x)] = ramp(8)
            return x + self.tables[len(x)]

    module, ramp = Tables(), functools.cache(lambda size: torch.arange(float(size)))
    module.tables = {}
    with pytest.raises(mpk.Error, match=r"tables'.*call the module once first"):
        mpk.compile(wrap(module), X, "cpu")
    assert not module.tables
    expected = module(X)
    assert mpk.compile(wrap(module), X, "cpu")(X).tolist() == expected.tolist()


def test_a_trace_that_fails_leaves_nothing_either():
    seen = []
    with pytest.raises(mpk.Error, match="cannot trace"):
        mpk.compile(lambda x: seen.append(x) or x @ x, X, "cpu")
    assert not seen


@pytest.mark.parametrize("change", [lambda m: m.weight.neg_(), nn.Module.bfloat16, nn.Module.eval])
@torch.no_grad()
def test_a_search_result_refuses_a_changed_module(change):
    module = nn.Linear(8, 8)
    fast = mpk.superoptimize(module, X, "cpu", budget=1)
    torch.testing.assert_close(fast(X), module(X))
    change(module)
    with pytest.raises(mpk.Error, match="has changed"):
        fast(X)


def test_the_check_runs_no_more_python_for_a_deeper_module():
    def calls(depth):
        state, events = mpk.compile(nn.Sequential(*(Settings().linear for _ in range(depth))), X, "cpu")._state, []
        sys.setprofile(lambda *event: events.append(event))
        state.current()
        sys.setprofile(None)
        return len(events)

    assert calls(2) == calls(8)
