"""Each op's one meaning is torch's function of that name, and the CPU's fast kernels agree with it."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from xdsl.dialects.builtin import bf16, f32, i32
from xdsl.ir import Block
from xdsl.transforms.dead_code_elimination import would_be_trivially_dead

import mpk
from mpk.dialects import program, tensor
from mpk.dialects.layouts import Layout
from mpk.dialects.types import shape_of, tensor_type
from mpk.runtime.interpret.torch_kernels import by_meaning, torch_kernel
from support import ROOT


def rope(x, cos, sin):
    width = cos.shape[-1]
    front, back = x[..., :width].chunk(2, -1)
    return torch.cat([x[..., :width] * cos + torch.cat([-back, front], -1) * sin, x[..., width:]], -1)


X = [(3, 24)]
CASES = {
    "map": ([(3, 24), (24,)], lambda x, y: tensor.MapOp("sub", x, y), torch.sub),
    "mean": (X, tensor.MeanOp, lambda x: x.mean(-1, keepdim=True)),
    "rms_norm": (X, lambda x: tensor.RmsNormOp(x, 0.1), lambda x: F.rms_norm(x, [24], eps=0.1)),
    "layer_norm": (X, lambda x: tensor.LayerNormOp(x, 0.1), lambda x: F.layer_norm(x, [24], eps=0.1)),
    "rope": ([(3, 2, 16), (3, 1, 16), (3, 1, 16)], tensor.RopeOp, rope),
    "partial_rope": ([(3, 2, 16), (3, 1, 8), (3, 1, 8)], lambda *x: tensor.RopeOp(*x, width=8), rope),
    "softmax": (X, tensor.SoftmaxOp, lambda x: x.softmax(-1)),
    "cumsum": (X, tensor.CumsumOp, lambda x: x.cumsum(-1)),
    "linear": ([(3, 24), (5, 24), (5,)], tensor.LinearOp, F.linear),
    "matmul": ([(2, 3, 8), (2, 5, 8)], tensor.MatmulOp, lambda x, y: (x @ y.mT).flatten(0, 1)),
    "strided": (X, lambda x: tensor.StridedOp(x, Layout.dense((3, 24)).permuted([1, 0]), (24, 3)), torch.t),
    "reshape": (X, lambda x: tensor.ReshapeOp(x, (2, 12)), lambda x: x.view(3, 2, 12)),
    "slice": (X, lambda x: tensor.SliceOp(x, 4, 8), lambda x: x[:, 4:12]),
    "concat": ([(3, 24), (3, 4)], tensor.ConcatOp, lambda *parts: torch.cat(parts, -1)),
    "top_k": (X, lambda x: tensor.TopKOp(x, 2), lambda x: x.topk(2).values),
    "top_k_indices": (X, lambda x: tensor.TopKOp.indices(x, 2), lambda x: x.topk(2).indices),
    "argmax": (X, tensor.ArgmaxOp, lambda x: x.argmax(-1)),
}


@pytest.mark.parametrize("name", CASES)
def test_type_meaning_and_kernel(name):
    shapes, build, reference = CASES[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    op, expected = build(*Block(arg_types=[tensor_type(shape, f32) for shape in shapes]).args), reference(*inputs)
    op.verify()
    assert shape_of(op.result) == expected.shape
    for actual in (by_meaning(op, *inputs), torch_kernel(op, torch.float32)(*inputs)):
        torch.testing.assert_close(actual.float(), expected.float())


def test_only_attention_outlives_its_uses():
    heads, indices = tensor_type((1, 2, 16), bf16), tensor_type((1,), i32)
    x, at = Block(arg_types=[heads, indices]).args
    cache = tensor.CacheOp("cache", 2, 16)
    attention = tensor.AttentionOp(x, x, x, cache.result, at, at, scale=1.0)
    assert [would_be_trivially_dead(op) for op in (cache, tensor.RmsNormOp(x, 0.1), attention)] == [True, True, False]


def test_the_guide_shows_the_real_composite():
    excerpt = (ROOT / "CONTRIBUTING.md").read_text().split("```python excerpt\n")[1].split("```")[0]
    assert excerpt == inspect.getsource(tensor.SoftmaxOp)


def running_sum(width):
    row = f"tensor<9x{width}xf32>"
    return program.parse(f"func.func @f(%x: {row}) -> {row} {{ %y = mpk.cumsum %x : {row} func.return %y : {row} }}")


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [1, 130, 256])
def test_cumsum_in_a_kernel(width, device):
    x = torch.randint(-99, 99, (9, width), generator=torch.Generator().manual_seed(0)).float()
    x[0, width // 2] = torch.inf
    assert torch.equal(
        mpk.load(running_sum(width), device=device)(x.to(device.replace("emulator", "cpu"))).cpu(), x.cumsum(-1)
    )


def test_a_wide_cumsum_is_refused():
    with pytest.raises(mpk.Error, match=r"mpk_tile\.cumsum has no GPU form for a tile of 1 by 260"):
        mpk.emit_cuda(running_sum(260))
