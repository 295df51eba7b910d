"""Seeded random programs of the ops that `mpk.compile` supports, and how their results are judged."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

SIZES = (1, 2, 3, 4, 5, 8, 12, 16, 24)
LARGEST = 4000
UNARY = [
    F.relu,
    F.silu,
    F.gelu,
    F.softplus,
    F.leaky_relu,
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    lambda x: x * 0.7,
    lambda x: 1 - x,
    lambda x: (x.abs() + 1).log(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: x.clamp(-0.5, 1.0),
    lambda x: x.clone().mul_(0.5),
    lambda x: torch.where(x > 0, x, x * 0.25),
]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda x, y: x / (y.abs() + 1)]


class RandomGraph(nn.Module):
    """Each step takes earlier values, mostly the latest. The last value and one other are returned."""

    def __init__(self, seed, steps=8):
        super().__init__()
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.parts, self.weights = nn.ModuleList(), nn.ParameterList()
        self.inputs = [torch.randn([self.size() for _ in range(self.random.randint(1, 4))]), torch.randint(7, (2, 3))]
        self.steps = []
        self.values = list(self.inputs)
        kinds = [getattr(self, name) for name in dir(type(self)) if name.startswith("make_")]
        with torch.no_grad():
            while len(self.steps) < steps:
                source = self.earlier() if self.random.random() < 0.15 or not self.steps else len(self.values) - 1
                step = self.random.choice(kinds)(self.values[source])
                if step and (value := step(self, self.values[source], self.values)).ndim and value.numel() < LARGEST:
                    self.steps.append((source, step))
                    self.values.append(value)
        self.returned = len(self.values) - 1, self.earlier()

    def forward(self, *inputs):
        values = list(inputs)
        for source, step in self.steps:
            values.append(step(self, values[source], values))
        return [values[index] for index in self.returned]

    def size(self):
        return self.random.choice(SIZES)

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def earlier(self, fits=lambda value: True):
        return self.random.choice([n for n, value in enumerate(self.values) if n != 1 and fits(value)])

    def weight(self, *shape, scale=1.0):
        self.weights.append(torch.randn(shape) * scale)
        return len(self.weights) - 1

    def part(self, module):
        for weight in module.parameters():
            weight.normal_(0, weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1)
        self.parts.append(module.eval())
        return len(self.parts) - 1

    def make_unary(self, x):
        function = self.random.choice(UNARY)
        return lambda m, x, _: function(x)

    def make_residual(self, x):
        function, other = self.random.choice(BINARY), self.earlier(lambda value: value.shape == x.shape)
        return lambda m, x, values: function(x, values[other])

    def make_broadcast(self, x):
        shape = [self.random.choice([1, size if size > 1 else self.size()]) for size in x.shape[self.axis(x) :]]
        function, n = self.random.choice(BINARY), self.weight(*shape)
        return lambda m, x, _: function(x, m.weights[n])

    def make_linear(self, x):
        n = self.part(nn.Linear(x.shape[-1], self.random.choice([8, 10, 16, 24]), bias=self.random.random() < 0.5))
        return lambda m, x, _: m.parts[n](x)

    def make_matmul(self, x):
        n = self.weight(*x.shape[self.axis(x) : -2], x.shape[-1], self.size(), scale=x.shape[-1] ** -0.5)
        return lambda m, x, _: x @ m.weights[n]

    def make_gram(self, x):
        return x.ndim > 1 and (lambda m, x, _: x @ x.mT / x.shape[-1])

    def make_reduction(self, x):
        function = self.random.choice([torch.sum, torch.mean, torch.amax, torch.amin])
        axes, keep = tuple({self.axis(x), self.axis(x)}), self.random.random() < 0.5
        return lambda m, x, _: function(x, axes, keep)

    def make_centred(self, x):
        axis = self.axis(x)
        return lambda m, x, _: x - 0.5 * x.mean(axis, keepdim=True)

    def make_softmax(self, x):
        function, axis = self.random.choice([torch.softmax, torch.log_softmax]), self.axis(x)
        return lambda m, x, _: function(x, axis)

    def make_norm(self, x):
        n = self.part(self.random.choice([nn.LayerNorm, nn.RMSNorm])(x.shape[self.axis(x) :], eps=0.1))
        return lambda m, x, _: m.parts[n](x)

    def make_attention(self, x):
        causal, other = self.random.random() < 0.5, self.earlier(lambda value: value.shape == x.shape)
        return x.ndim > 2 and (lambda m, x, v: F.scaled_dot_product_attention(x, x.tanh(), v[other], is_causal=causal))

    def make_heads(self, x):
        if x.ndim != 3 or x.shape[-1] % 2:
            return None
        n = self.part(nn.MultiheadAttention(x.shape[-1], 2, batch_first=self.random.random() < 0.5))
        return lambda m, x, _: m.parts[n](x, x, x, need_weights=False)[0]

    def make_embedding(self, x):
        if len(self.steps) > 2:
            return None
        n = self.part(nn.Embedding(7, self.size()))
        return lambda m, _, values: m.parts[n](values[1])

    def make_permute(self, x):
        order = self.random.sample(range(x.ndim), x.ndim)
        return lambda m, x, _: x.permute(order)

    def make_reshape(self, x):
        size = self.random.choice([size for size in SIZES if x.numel() % size == 0])
        shape = self.random.choice([(size, -1), (-1, size), (-1, 1, size)])
        return lambda m, x, _: x.reshape(shape)

    def make_slice(self, x):
        axis = self.axis(x)
        start = self.random.randrange(x.shape[axis])
        index = self.random.choice([start, slice(start, None), slice(None, start + 1), slice(start // 2, None, 2)])
        return lambda m, x, _: x[(*[slice(None)] * axis, index)]

    def make_concat(self, x):
        axis = self.axis(x)
        other = self.earlier(lambda y: y.ndim == x.ndim and y.select(axis, 0).shape == x.select(axis, 0).shape)
        return lambda m, x, values: torch.cat([x, values[other], -x], axis)


def in_type(tensors, dtype):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tensors)


def assert_agrees(module, inputs, actual):
    """Against float64, our error may be twice eager PyTorch's in the same type, plus two roundings in it.

    On results of a few elements, eager's error can be nothing by luck.
    """
    with torch.no_grad():
        eager = module(*inputs)
        exact = (copy.deepcopy(module).double() if isinstance(module, nn.Module) else module)(
            *in_type(inputs, torch.float64)
        )
    for ours, theirs, truth in zip(*map(pytree.tree_leaves, (actual, eager, exact)), strict=True):
        if theirs is None:
            assert ours is None
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not theirs.is_floating_point():
            assert torch.equal(ours, theirs)
            continue
        errors = [float((y.to(truth.device).double() - truth).norm()) for y in (ours, theirs)]
        # In float32, exp and division are the GPU's fast ones, which are good to a few units in the last place.
        rounding = max(torch.finfo(theirs.dtype).eps, 2**-20) * max(float(truth.norm()), 0.1 * truth.numel() ** 0.5)
        assert errors[0] <= 2 * errors[1] + 2 * rounding, f"our error is {errors[0]:.3g}; eager's is {errors[1]:.3g}"
