import copy
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from random_graphs import assert_agrees
from torch import nn

import mpk
from mpk.common.errors import KernelError
from mpk.passes import pipeline
from mpk.runtime.launch.emulator import EmulatorLauncher
from mpk.runtime.launch.kernel import Kernel
from support import FEW_SMS

GATE = mpk.custom_op(
    "def gate(x, shift):\n  half = width(x) / 2\n  return silu(x[:half]) * x[half:] - max(x[:half]) + shift"
)
CAPTURED = torch.tensor(2.0)


class Call(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def by_hand(q, k, v):
    causal = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
    return torch.softmax((q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).masked_fill(~causal, -math.inf), -1) @ v


def assigned(x):
    y = torch.zeros_like(x)
    y[:, 1:3] = x[:, :2] * 2
    y[0] += 1
    y[1, 4] = 1.5
    y[..., 14:].zero_()
    return y


def padding(*lengths):
    return torch.arange(5) >= torch.tensor(lengths)[:, None]


def cases():
    torch.manual_seed(0)
    x, heads = torch.randn(2, 5, 16), [torch.randn(2, 4, 5, 8) for _ in range(3)]
    attention = nn.MultiheadAttention(16, 2, batch_first=True)
    norm = nn.BatchNorm1d(5)
    norm(3 * x + 1)
    return {
        "encoder": (nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), x),
        "masked encoder": (
            Call(
                lambda m, x, mask: m(x, src_key_padding_mask=mask),
                nn.TransformerEncoderLayer(16, 2, 24, 0.1, "gelu", batch_first=True, norm_first=True),
            ),
            x,
            padding(3, 5),
        ),
        "transformer": (
            Call(
                lambda m, x, causal, mask: m(x, x, causal, causal, src_key_padding_mask=mask),
                nn.Transformer(16, 2, 1, 1, 24, batch_first=True),
            ),
            x,
            torch.ones(5, 5, dtype=torch.bool).triu(1),
            padding(3, 5),
        ),
        "decoder": (nn.TransformerDecoderLayer(16, 2, 24), x, torch.randn(3, 5, 16)),
        "attention weights": (Call(lambda m, x: m(x, x, x), attention), x),
        "cross attention": (Call(lambda m, x, mask: m(x[:, :2], x, x, mask), attention), x, padding(1, 4)),
        "by hand": (by_hand, *heads),
        "grouped heads": (
            lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :2], v[:, 2:], enable_gqa=True),
            *heads,
        ),
        "a row all masked": (F.scaled_dot_product_attention, *heads, padding(0, 5, 2, 3, 1)),
        "embedding": (
            Call(lambda a, b, ids: a(ids) + b(torch.arange(3)), nn.Embedding(9, 12), nn.Embedding(4, 12)),
            torch.tensor([[0, 8, 3], [1, 1, 7]]),
        ),
        "norms": (nn.Sequential(norm, nn.GroupNorm(1, 5), nn.GLU(), nn.Mish(), nn.ELU(), nn.Hardswish()), x),
        "statistics": (lambda x: (x.var(1), x.std(), x.sum(), x.max(-1).values, F.normalize(x), x.min()), x),
        "joined": (lambda x: torch.stack(x.split([3, 10, 3], -1)[::2], 1).repeat(1, 2, 1, 1).flatten(1), x),
        "einsum": (lambda x: torch.einsum("bik,bjk->jbi", x, x * 2), x),
        "assigned": (assigned, x),
        "truths": (lambda x: ((x > 0.1) & ~(x >= 1), (x != 0).to(x.dtype) * x, x * False), x),
        "custom": (lambda x: GATE(x[..., :10], x.mean(-1, keepdim=True)), x),
        "nested": (lambda xs, n: {"sum": xs[0] + n * xs[1], "none": None}, [x[0], x[1]], 3),
    }


@pytest.mark.parametrize("name", cases())
def test_agrees_with_eager_on_the_cpu_and_task_by_task(name):
    module, *inputs = cases()[name]
    if isinstance(module, nn.Module):
        module.eval().requires_grad_(False)
    assert_agrees(module, inputs, mpk.compile(module, inputs, "cpu")(*inputs))
    ir = mpk.import_module(module, inputs, weights=(weights := {}))
    FEW_SMS.attach(ir)
    mpk.run_pipeline(ir)
    leaves = torch.utils._pytree.tree_leaves
    results = leaves(mpk.load(ir, weights, "cpu")(*filter(torch.is_tensor, leaves(inputs))))
    with torch.no_grad():
        expected = [torch.atleast_1d(y) for y in leaves(module(*inputs)) if y is not None]
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize(("rows", "width"), [(131, 12), (67, 300), (3, 4101)])
@torch.no_grad()
def test_sizes_that_tasks_do_not_divide(rows, width):
    def function(linear, x):
        y = linear(torch.cat([x.softmax(-1), x[:, :4]], -1)[:, -16:]).T
        return y * y.amax(0), x.mT[-5:] @ x + x.mean(0)

    torch.manual_seed(0)
    module, x = Call(function, nn.Linear(16, 21)).bfloat16(), torch.randn(rows, width).bfloat16()
    ir = mpk.import_module(module, x)
    FEW_SMS.attach(ir)
    mpk.run_pipeline(ir)
    assert_agrees(module, [x], mpk.load(ir, module.state_dict(), "emulator" if rows == 67 else "cpu")(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["masked encoder", "decoder", "by hand", "a row all masked", "statistics", "truths"])
def test_agrees_with_eager_on_the_gpu(name):
    with torch.device("cuda"):
        module, *inputs = cases()[name]
        if isinstance(module, nn.Module):
            module.eval().requires_grad_(False)
        assert_agrees(module, inputs, mpk.compile(module, inputs)(*inputs))


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_comparisons_see_rounded_values(device):
    def function(x, limit):
        y, half = x * 1.1, x.half() * x.half()
        return y == y.amax(0), half == half.amax(0), x.clamp(max=0.1) == 0.1, x <= limit, x < 257

    x = torch.linspace(-3, 3, 24).view(3, 8).bfloat16()
    x[0, 0], x[0, 1], limit = 256, 0.1, torch.tensor(0.1)
    ir = mpk.import_module(function, (x, limit))
    FEW_SMS.attach(ir)
    mpk.run_pipeline(ir)
    torch.testing.assert_close(mpk.load(ir, {}, device)(x, limit[None]), function(x, limit))


def mlp(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 10)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@torch.no_grad()
def test_a_call_is_one_launch_at_the_types_own_precision(dtype, monkeypatch):
    module, x = mlp(dtype), torch.randn(3, 16).to(dtype)
    fast = mpk.compile(module, x, "emulator")
    launches, launch = [], EmulatorLauncher.launch
    monkeypatch.setattr(EmulatorLauncher, "launch", lambda *arguments: launches.append(launch(*arguments)))
    with torch.profiler.profile() as profile:
        y = fast(x)
    assert len(launches) == 1 and not [event for event in profile.events() if "copy" in event.name]
    fast(-x)
    assert y.is_contiguous()
    assert_agrees(module, [x], y)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@torch.no_grad()
def test_reads_todays_parameters_and_any_strides(device):
    module, x = mlp(), torch.randn(3, 16).bfloat16()
    fast = mpk.compile(module, x, device)
    module[1].weight.data.mul_(-2)
    module[3].bias = nn.Parameter(torch.full_like(module[3].bias, 3))
    module[3].weight.data = torch.randn(24, 10).bfloat16().T
    unaligned = torch.cat([x[0, :1], x.flatten()])[1:].view(3, 16)
    for given in (x, x.T.contiguous().T, unaligned, x[:1].expand(3, 16)):
        assert_agrees(module, [given], fast(given))
    module.float()
    with pytest.raises(mpk.Error, match=r"'0.weight' was torch.bfloat16\[16\] on cpu .* but is torch.float32"):
        fast(x)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda module: module.train(), "training"),
        (lambda module: setattr(module[0], "eps", 0.5), "0.eps"),
        (lambda module: module.__setitem__(2, nn.ReLU()), "2"),
    ],
)
def test_other_changes_to_the_module_are_refused(change, name):
    module, x = mlp(torch.float32).eval(), torch.randn(3, 16)
    fast = mpk.compile(module, x, "cpu")
    change(module)
    with pytest.raises(mpk.Error, match=f"'{name}' has changed"):
        fast(x)


@pytest.mark.gpu
@torch.no_grad()
def test_queued_calls_follow_any_stream():
    module, x = mlp().cuda(), torch.randn(3, 16).bfloat16().cuda()
    fast = mpk.compile(module, x)
    expected = fast(x)
    assert_agrees(module, [x], expected)
    torch.cuda.synchronize()
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            results = [fast(x.clone()).clone() for _ in range(50)]
            assert not stream.query()
            assert all(torch.equal(y, expected) for y in results)
    assert torch.equal(mpk.compile(module.cpu(), x.cpu(), "cuda")(x.cpu()), expected.cpu())


def test_a_fault_is_reported_by_the_next_call_and_the_one_after_works(monkeypatch):
    kernels, call = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *xs: kernels.append(kernel) or call(kernel, *xs))
    module, x = mlp().requires_grad_(False), torch.randn(3, 16).bfloat16()
    fast = mpk.compile(module, x, "emulator")
    y = fast(x)
    kernels[0].faults[:2] = torch.tensor([1, len(kernels[0].layout.sites) - 1])
    with pytest.raises(KernelError, match="an earlier call gave NaN: the kernel gave up"):
        fast(x)
    assert torch.equal(fast(x), y)


def test_a_backward_pass_fails_instead_of_losing_gradients():
    module, x = mlp(torch.float32), torch.randn(3, 16)
    y = mpk.compile(module, x, "cpu")(x)
    assert_agrees(module, [x], y.detach())
    with pytest.raises(mpk.Error, match="no backward pass"):
        (y.sum() + module[0].weight.sum()).backward()
    hidden = torch.ones(16, requires_grad=True)
    assert mpk.compile(lambda x: x * hidden, x, "cpu")(x).requires_grad


def test_results_have_eagers_strides_and_aliases():
    def function(x):
        y = x.T + 1
        return y, y[1], x[0], torch.ones(2)

    x = torch.randn(3, 16)
    fast = mpk.compile(function, x, "cpu")
    y, row, first, ones = fast(x)
    assert y.stride() == function(x)[0].stride()
    assert (row.data_ptr(), first.data_ptr()) == (y[1].data_ptr(), x.data_ptr())
    ones += 1
    torch.testing.assert_close(fast(x), function(x))


def test_too_many_tensors_are_refused_before_any_pass(monkeypatch):
    monkeypatch.setattr(pipeline, "run_passes", lambda *_: pytest.fail("the passes ran"))
    with pytest.raises(mpk.Error, match="takes 481 tensors, but its limit is 480"):
        mpk.compile(nn.Sequential(*(nn.Linear(8, 8) for _ in range(240))), torch.ones(8), "emulator")


def test_an_unsupported_op_is_refused_by_name_and_line():
    def function(x):
        return (x + 1).sort().values

    line = inspect.getsourcelines(function)[1] + 1
    for compiler in (mpk.compile, mpk.import_module):
        with pytest.raises(mpk.Error, match=rf"aten.sort \(.*test_compile.py:{line}\)"):
            compiler(function, (torch.ones(4),))


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (lambda x: x.add_(1), [torch.ones(4)], "changes an input in place"),
        (lambda x: x if x.sum() > 0 else -x, [torch.ones(4)], r"test_compile.py:\d+\): it takes a number from"),
        (lambda x, n: x.narrow(0, n, 2) * 2, [torch.ones(4), torch.tensor(1)], "takes a number from a tensor"),
        (lambda x: x * (CAPTURED + 1).item(), [torch.ones(4)], "takes a number from a tensor"),
        (lambda x: x * CAPTURED.tolist(), [torch.ones(4)], "takes a number from a tensor"),
        (lambda x: x * torch.tensor([CAPTURED]), [torch.ones(4)], "takes a number from a tensor"),
        (lambda x: F.leaky_relu(x, CAPTURED), [torch.ones(4)], "takes a number from a tensor"),
        (lambda x: x * CAPTURED.add_(1), [torch.ones(4)], "in place"),
        (lambda x: x.sum(0), [torch.ones(0, 4)], "empty tensors"),
        (lambda x: x + 1, [torch.ones(4).double()], "float64"),
        (lambda x: x + 1, [torch.ones(4).long()], "integers"),
        (lambda x: x + 1, [torch.ones(0, 4)], r"empty tensors, and one here has shape \[0, 4\]"),
        (lambda x: x.sum(), [torch.ones(2**17)], "the limit is 65536"),
        (lambda x: x.max(0).indices, [torch.ones(4)], "aten.max"),
        (lambda x: x * 0.5, [torch.ones(4).long()], "integers"),
        (lambda x: x.repeat(2), [torch.ones(4).long()], "integers"),
        (lambda x: (x + 1).diagonal().exp(), [torch.ones(4, 4)], "aten.diagonal"),
        (lambda x: x.div(2, rounding_mode="floor"), [torch.ones(4)], "without options"),
        (nn.Dropout(), [torch.ones(4)], "bernoulli|dropout"),
        (nn.Conv1d(1, 1, 1), [torch.ones(1, 4)], r"aten.convolution \(.*conv.py"),
        (nn.Linear(3, 3), [torch.ones(4)], "cannot trace Linear"),
        ("model", [], "not a str"),
        (torch.relu, {"x": 1}, "must be a tuple"),
    ],
)
def test_bad_programs_are_refused(function, inputs, message):
    before = copy.deepcopy(inputs)
    with pytest.raises(mpk.Error, match=message):
        mpk.compile(function, inputs, "cpu")
    torch.testing.assert_close(inputs, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.tensor([0, 1, 2]), 2], r"'ids' was torch.int64\[2\]"),
        ([torch.tensor([0, 5]), 2], "holds 5, but must be from 0 to 4"),
        ([torch.tensor([0, 1]), 3], "for the argument 2, but got 3"),
        ([torch.tensor([0, 1])], "arguments like"),
        ([None, 2], "must be a torch tensor"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    table = torch.randn(5, 8)
    fast = mpk.compile(lambda ids, n: F.embedding(ids[1:], table) * n, (torch.tensor([0, 1]), 2), "cpu")
    with pytest.raises(mpk.Error, match=message):
        fast(*arguments)
