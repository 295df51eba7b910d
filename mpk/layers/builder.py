"""The calls that declare tensors and add layers."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import torch
from xdsl.ir import SSAValue

from mpk.common.errors import Error, UnsupportedError, expect_integer, is_integer
from mpk.dialects import tensor
from mpk.dialects.ranks import SHARE_ALIGNMENT
from mpk.dialects.types import shape_of
from mpk.dialects.worker import MAX_ROWS
from mpk.layers.graph import Choice, Graph, Projection
from mpk.layers.tensors import Attached, Tensor, as_weight, expect_floats, expect_handle, expect_integers, interleave

IO_CATEGORIES = ("cuda_tensor", "nvshmem_tensor")
EPS = 1e-6

Hint = Sequence[int] | None
"""`grid_dim` and `block_dim`. The compiler chooses its own."""


class Builder:
    def __init__(self, requests: int, ranks: int) -> None:
        self._requests, self._ranks = requests, ranks
        self._rows: int | None = None
        self._open: Graph | None = Graph(ranks)
        self._attached: dict[Hashable, Attached] = {}

    def attach_input(self, torch_tensor: torch.Tensor, name: str | None = None) -> Tensor:
        """A weight, a cache, or an input or output of a layer. docs/layers.md says what memory is shared."""
        name, given = _name(name), torch_tensor
        if not isinstance(given, torch.Tensor) or given.is_meta or given.layout != torch.strided:
            raise Error(f"'{name}' must be a dense torch tensor that has memory; got {type(given).__name__}")
        if not given.ndim or not given.numel():
            raise Error(f"'{name}' must have an axis and an element, but its shape is {list(given.shape)}")
        # Tied weights are one tensor, however often they are attached.
        place = _place(given)
        if place not in self._attached or _place(self._attached[place].memory) != place:  # it may have moved since
            self._attached[place] = Attached(name, tuple(given.shape), given.dtype, given)
        return self._attached[place]

    def new_tensor(
        self,
        dims: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: torch.dtype = torch.bfloat16,
        name: str | None = None,
        io_category: str = "cuda_tensor",
    ) -> Tensor:
        """Scratch, which layers may write again and again."""
        name = _name(name)
        if not isinstance(dims, tuple | list) or not dims or not all(is_integer(n) and 0 < n < 2**31 for n in dims):
            raise Error(f"the dims of '{name}' must be a tuple of positive integers, not {dims!r}")
        dense = tuple(math.prod(dims[axis + 1 :]) for axis in range(len(dims)))
        if strides is not None and (not isinstance(strides, tuple | list) or tuple(strides) != dense):
            raise Error(f"the strides of '{name}' must be None or {dense}, not {strides!r}")
        if dtype not in (torch.bfloat16, torch.int64):
            raise Error(f"the dtype of '{name}' must be mpk.bfloat16 or mpk.int64, not {dtype!r}")
        if io_category not in IO_CATEGORIES:
            raise Error(f"unknown io_category {io_category!r}; choose from {', '.join(IO_CATEGORIES)}")
        return Tensor(name, tuple(map(int, dims)), dtype)

    def fuse_tensors(
        self, inputs: Sequence[Tensor], fused_dim: int, num_groups: int, name: str | None = None
    ) -> Tensor:
        """One weight from several: each group of its rows holds a share of each input in turn."""
        if not isinstance(inputs, tuple | list) or not inputs:
            raise Error("the inputs of fuse_tensors must be a list of attached tensors")
        if not is_integer(fused_dim) or fused_dim != 0:
            raise UnsupportedError(f"tensors are fused along their first axis, so fused_dim is 0, not {fused_dim!r}")
        handles = [expect_handle("each input", handle) for handle in inputs]
        return interleave(handles, expect_integer("num_groups", num_groups, 1), _name(name))

    def embed_layer(
        self, input: Tensor, weight: Tensor, output: Tensor, grid_dim: Hint = None, block_dim: Hint = None
    ) -> None:
        """The rows of `weight` for `tokens[:, step]`. `input` only stands for those."""
        graph = self._graph()
        expect_integers("input", input)
        vocabulary, width = expect_floats("weight", weight, None, None)
        self._activation("output", output, width, self._requests)
        graph.write(output, graph.emit(tensor.GatherOp(graph.weight(weight, "embedding"), graph.tokens)))
        graph.vocabulary = min(vocabulary, graph.vocabulary or vocabulary)

    def rmsnorm_linear_layer(
        self,
        input: Tensor,
        weight_norm: Tensor,
        weight_linear: Tensor,
        output: Tensor,
        grid_dim: Hint = None,
        block_dim: Hint = None,
        *,
        eps: float = EPS,
    ) -> None:
        """(rms_norm(input) * weight_norm) @ weight_linear^T"""
        graph, width = self._graph(), self._activation("input", input)
        expect_floats("weight_norm", weight_norm, width)
        self._activation("output", output, expect_floats("weight_linear", weight_linear, None, width)[0])
        graph.keep_constant([*as_weight(weight_norm).parts, *as_weight(weight_linear).parts])
        graph.write(output, Projection(graph.read(input), weight_norm, weight_linear, _eps(eps)))

    def attention_layer(
        self,
        input: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        cos_pos_embed: Tensor | None,
        sin_pos_embed: Tensor | None,
        output: Tensor,
        grid_dim: Hint = None,
        block_dim: Hint = None,
        *,
        eps: float = EPS,
    ) -> None:
        """Causal attention at `step`. For each KV head in turn, `input` holds its queries, its key and its value."""
        graph, eps = self._graph(), _eps(eps)
        slots, _, kv_heads, size = expect_floats("k_cache", k_cache, None, None, None, None)
        expect_floats("v_cache", v_cache, *k_cache.dims)
        if slots < self._requests or size % 8 or v_cache.dtype != k_cache.dtype:
            raise Error(
                f"'{k_cache.name}' and '{v_cache.name}' must be [at least {self._requests} requests, positions, heads, "
                f"a multiple of 8] of one dtype, but are {list(k_cache.dims)} of {k_cache.dtype} and {v_cache.dtype}"
            )
        queries, keys = self._activation("output", output, None, self._requests), kv_heads * size
        if queries % keys:
            raise Error(f"the {queries} columns of '{output.name}' are no multiple of {kv_heads} KV heads of {size}")
        self._activation("input", input, queries + 2 * keys)
        for role, gain in (("q_norm", q_norm), ("k_norm", k_norm)):
            if gain is not None:
                expect_floats(role, gain, size)
        tables = {"cos_pos_embed": cos_pos_embed, "sin_pos_embed": sin_pos_embed}
        rotates = cos_pos_embed is not None or sin_pos_embed is not None
        for role, table in tables.items() if rotates else ():
            expect_floats(role, table, None, size)

        # All queries, then all keys, then all values: what fuse_tensors interleaved comes apart again.
        shares = np.split(np.arange(input.dim(1)).reshape(kv_heads, -1), [-2 * size, -size], axis=1)
        joined = graph.columns(graph.content(input), np.concatenate([part.ravel() for part in shares]), "attention")

        def heads(start: int, width: int, gain: Tensor | None = None, role: str = "") -> SSAValue:
            x = graph.reshape(graph.slice(joined, start, width), width // size, size)
            return x if gain is None else graph.norm(x, gain, eps, role)

        query, key = heads(0, queries, q_norm, "queries"), heads(queries, keys, k_norm, "keys")
        if angles := [graph.row_at_position(table, role) for role, table in tables.items() if table]:
            query, key = (graph.emit(tensor.RopeOp(x, angles[0], angles[1])) for x in (query, key))
        value, cache = heads(queries + keys, keys), graph.cache(k_cache, v_cache)
        attended = graph.emit(
            tensor.AttentionOp(query, key, value, cache, graph.positions, graph.slots, scale=size**-0.5)
        )
        graph.write(output, graph.reshape(attended, queries))

    def linear_with_residual_layer(
        self,
        input: Tensor,
        weight: Tensor,
        residual: Tensor,
        output: Tensor,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        """input @ weight^T + residual"""
        self._activation("input", input)
        self._add_linear(self._graph().read(input), weight, residual, output, "linear")

    def silu_mul_linear_with_residual_layer(
        self,
        input: Tensor,
        weight: Tensor,
        residual: Tensor,
        output: Tensor,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        """(silu(gate) * up) @ weight^T + residual, where gate and up are the halves of `input`."""
        graph, half = self._graph(), expect_floats("weight", weight, None, None)[1]
        self._activation("input", input, 2 * half)
        joined = graph.read(input)
        gate = graph.map("silu", graph.slice(joined, 0, half))
        self._add_linear(graph.map("mul", gate, graph.slice(joined, half, half)), weight, residual, output, "gated")

    def allreduce_layer(
        self, input: Tensor, buffer: Tensor, output: Tensor, grid_dim: Hint = None, block_dim: Hint = None
    ) -> None:
        """The sum of `input` over all ranks, in which the residual of the layer that wrote it counts once."""
        graph = self._graph()
        self._activation("output", output, self._activation("input", input))
        expect_floats("buffer", buffer, self._ranks, *input.dims)
        if self._ranks > 1 and input.dim(1) % SHARE_ALIGNMENT:
            raise Error(f"ranks sum multiples of {SHARE_ALIGNMENT} columns, but '{input.name}' has {input.dim(1)}")
        graph.write(output, graph.all_reduce(graph.read(input)) if self._ranks > 1 else graph.content(input))

    def argmax_layer(self, input: Tensor, output: Tensor, grid_dim: Hint = None, block_dim: Hint = None) -> None:
        """The column of each row's largest value. After `embed_layer`, it becomes the next token."""
        width = self._activation("input", input)
        self._write_choice(output, Choice(self._graph().content(input), width))

    def argmax_partial_layer(
        self, input: Tensor, output: Sequence[Tensor], grid_dim: Hint = None, block_dim: Hint = None
    ) -> None:
        """Writes a pair of (values, indices) for `argmax_reduce_layer`."""
        graph, width = self._graph(), self._activation("input", input)
        values, indices = self._pair("output", output)
        choice = Choice(graph.content(input), width, partial=True)
        graph.write(values, choice)
        graph.write(indices, choice)

    def argmax_reduce_layer(
        self, input: Sequence[Tensor], output: Tensor, grid_dim: Hint = None, block_dim: Hint = None
    ) -> None:
        """Ends the argmax that `argmax_partial_layer` began."""
        values, indices = map(self._graph().content, self._pair("input", input))
        if not isinstance(values, Choice) or values is not indices:
            raise Error("the input of argmax_reduce_layer must be the output of one argmax_partial_layer")
        self._write_choice(output, replace(values, partial=False))

    def _add_linear(self, x: SSAValue, weight: Tensor, residual: Tensor, output: Tensor, role: str) -> None:
        graph, width = self._graph(), expect_floats("weight", weight, None, shape_of(x)[1])[0]
        self._activation("residual", residual, width)
        self._activation("output", output, width)
        terms = graph.read(residual), graph.linear(x, weight, role)
        graph.write(output, total := graph.map("add", *terms))
        graph.with_residual[total] = terms

    def _write_choice(self, output: Tensor, choice: Choice) -> None:
        if math.prod(expect_integers("output", output).dims) != self._rows:
            raise Error(f"output '{output.name}' must hold one token for each of {self._rows} rows, not {output.dims}")
        self._graph().write(output, choice)
        self._graph().choice = choice

    def _pair(self, role: str, pair: Sequence[Tensor]) -> Sequence[Tensor]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise Error(f"{role} must be a pair of tensors: (values, indices)")
        self._activation(role, pair[0])
        expect_integers(role, pair[1])
        return pair

    def _activation(self, role: str, handle: Tensor, width: int | None = None, rows: int | None = None) -> int:
        """Its width. All activations have the same rows: one for each request, if a layer looks at `step`."""
        expect_floats(role, handle, rows, width)
        rows, width = expect_floats(role, handle, self._rows, width)
        self._rows = expect_integer("the number of rows", rows, 1, MAX_ROWS)
        return width

    def _graph(self) -> Graph:
        if self._open is None:
            raise Error("this kernel is compiled or finalized, so it takes no more layers; make a new one")
        return self._open


def _place(given: torch.Tensor) -> Hashable:
    return given.device, given.data_ptr(), given.shape, given.stride(), given.dtype


def _name(name: str | None) -> str:
    if name is not None and not isinstance(name, str):
        raise Error(f"a tensor's name is a string, not {name!r}")
    return name or "unnamed"


def _eps(eps: object) -> float:
    if not isinstance(eps, Real) or eps < 0 or not eps <= 1:
        raise Error(f"eps must be a number from 0 to 1, not {eps!r}")
    return float(eps)
