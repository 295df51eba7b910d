import tomllib
import warnings
from pkgutil import resolve_name

import pytest
import torch
from random_graphs import assert_agrees
from torch import nn

from mpk.modules.backend import backend
from mpk.modules.load import Program
from support import ROOT


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """The programs that are compiled. Any warning of mpk's that a test does not expect fails it."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    made, load = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *arguments: made.append(load(*arguments)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mpk")
        yield made


def test_the_entry_point_names_the_backend():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert resolve_name(points["torch_dynamo_backends"]["mpk"]) is backend


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.inference_mode()
def test_an_encoder_layer_is_one_kernel(device, kernels):
    memory = "cuda" if device == "cuda" else "cpu"
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).to(memory, torch.bfloat16).eval()
    x = torch.randn(2, 5, 16).to(memory, torch.bfloat16)
    fast = torch.compile(layer, backend=backend, options={"device": device})
    assert_agrees(layer, [x], fast(x))
    layer.linear2.weight.data.neg_()
    assert_agrees(layer, [x], fast(x))
    assert len(kernels) == 1


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_each_shape_is_compiled_once(dynamic, kernels):
    def function(x, scale):
        return (x.view(x.shape[0], 2, -1) * scale).softmax(-1) / x.shape[0], x.shape[0] + 1

    fast = torch.compile(function, backend=backend, dynamic=dynamic)
    for rows in (2, 3, 5, 3, 5):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(fast(x, 0.5), function(x, 0.5))
    assert len(kernels) == 3
    torch.testing.assert_close(fast(x, 0.25), function(x, 0.25))
    torch.testing.assert_close(fast(x.T.contiguous().T, 0.25), function(x, 0.25))


def test_unsupported_ops_stay_with_pytorch_under_one_warning(kernels):
    def function(x):
        y = (x * x).T
        return (y.cumsum(0).view(-1).sort().values.view_as(x) + y.T).tanh(), torch.rand(2) + torch.rand(2)

    x, fast = torch.randn(3, 8), torch.compile(function, backend=backend)
    with pytest.warns(UserWarning, match="to PyTorch: aten.cumsum, aten.rand, aten.sort$") as caught:
        results = [(torch.manual_seed(1), run(x))[1] for run in (fast, fast, function)]
    torch.testing.assert_close(results[:2], [results[2]] * 2)
    assert sum("mpk" in str(warning.message) for warning in caught) == 1 and len(kernels) == 2


def test_a_start_that_is_a_tensor_stays_with_pytorch():
    def function(x, start):
        return (x + 1).narrow(1, start, 2) * 2

    x, fast = torch.randn(3, 8), torch.compile(function, backend=backend, fullgraph=True)
    with pytest.warns(UserWarning, match="mpk leaves"):
        for start in map(torch.tensor, (1, 4)):
            torch.testing.assert_close(fast(x, start), function(x, start))


def test_gradients_flow(kernels):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    fast = torch.compile(layer, backend=backend)
    with pytest.warns(UserWarning, match=r"needs gradients.*no_grad"):
        fast(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(8, 8))
    assert not kernels
    with torch.no_grad():
        assert_agrees(layer, [x], fast(x))
    assert len(kernels) == 1


def test_changes_to_inputs_reach_the_caller_and_their_aliases(kernels):
    def step(state, x):
        state[0] += x.sum(0)
        return state * x

    def viewed(state, x):
        return state.add_(x)[1]

    x = torch.randn(3, 8)
    for function, shared in ((step, False), (step, True), (viewed, False)):
        outcomes = []
        for run in (function, torch.compile(function, backend=backend)):
            state = torch.ones(3, 8)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                outcomes.append((run(state, state[:] if shared else x).neg_(), state))
        torch.testing.assert_close(*outcomes)
        assert any("mpk leaves" in str(warning.message) for warning in caught)
    assert kernels


def test_sizes_that_depend_on_data_and_autocast():
    x, layer = torch.randn(3, 8), nn.Linear(8, 8).requires_grad_(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mpk leaves")
        for function in (lambda x: (x * 2)[x > 0].exp(), lambda x: x * (x + 1).sum().item()):
            torch.testing.assert_close(torch.compile(function, backend=backend, fullgraph=True)(x), function(x))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(torch.compile(layer, backend=backend)(x), layer(x), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("choice", [{"options": {"device": "tpu"}}, {"options": {"fast": 1}}, {"mode": "max-autotune"}])
def test_unknown_options_are_refused(choice):
    with pytest.raises(Exception, match="has one option, 'device'"):
        torch.compile(lambda x: x + 1, backend=backend, **choice)(torch.ones(2))
