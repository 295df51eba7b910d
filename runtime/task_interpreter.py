"""Runs the task and tile dialects with torch, task by task: the meaning of that IR."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from mpk.dialects import program, task, tile
from mpk.dialects.by_trip import as_on_trip
from mpk.dialects.types import Shape, element_of, shape_of
from mpk.dialects.worker import BLOCK_POSITIONS
from mpk.passes.analysis.task_graph import Run, TaskGraph
from mpk.runtime import paged_cache, torch_experts
from mpk.runtime.state import State, dtype_of
from mpk.runtime.torch_attention import capped
from mpk.runtime.torch_kernels import row_function


class TaskInterpreter:
    def __init__(self, function: func.FuncOp, state: State, seed: int | None = None) -> None:
        """With a `seed`, tasks run in a random order that the events allow; without, in program order."""
        self.function = function
        self.state = state
        self.graph = TaskGraph(function, ranks=state.ranks.count)
        self.random = None if seed is None or not task.events_in(function) else random.Random(seed)

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        given: dict[SSAValue, torch.Tensor] = dict(zip(self.function.args, arguments, strict=True))
        copies = [self._buffers(given, state) for state in self.state.of_each_rank()]
        for run, index in self._order():
            _Task(run, index, copies, self.state).run()
        results = [value.owner for value in program.returned_by(self.function)]
        return [
            copies[0][op.buffer].view(-1, *shape_of(op.tensor)[1:]) for op in results if isinstance(op, task.ResultOp)
        ]

    def _buffers(self, given: dict[SSAValue, torch.Tensor], state: State) -> dict[SSAValue, torch.Tensor]:
        buffers: dict[SSAValue, torch.Tensor] = {}
        for op in self.function.body.ops:
            match op:
                case task.AllocOp():
                    dtype = dtype_of(element_of(op.buffer))
                    buffers[op.buffer] = torch.full(
                        shape_of(op.buffer), math.nan if dtype.is_floating_point else -1, dtype=dtype
                    )
                case task.ArgumentOp():
                    buffers[op.buffer] = given[op.tensor].reshape(shape_of(op.buffer))
                case task.WeightOp():
                    buffers[op.buffer] = state.decoded(op) if op.layered else state.decoded(op)[0]
                case task.CacheOp():
                    buffers[op.buffer] = state[op]
        return buffers

    def _order(self) -> Iterator[tuple[Run, int]]:
        tasks = [(run, index) for run in self.graph.runs for index in range(run.count)]
        if self.random is None:
            yield from tasks
            return
        needs: list[list[int]] = [[] for _ in tasks]
        for family in task.events_in(self.function):
            for run in self.graph.runs_of[family.ends[1]]:
                if producer := self.graph.latest(family.ends[0], run):
                    for event in family.events:
                        sources = producer.first + producer.on_each_rank(event.producers.tasks)
                        for (rank, _), consumer in np.ndenumerate(run.first + run.on_each_rank(event.consumers.tasks)):
                            needs[consumer] += (sources.ravel() if family.remote else sources[rank]).tolist()
        # Depth first from random tasks, so that late tasks run as early as their events let them.
        done: set[int] = set()
        stack = self.random.sample(range(len(tasks)), len(tasks))
        while stack:
            if missing := [number for number in needs[stack[-1]] if number not in done]:
                stack += self.random.sample(missing, len(missing))
            elif (number := stack.pop()) not in done:
                done.add(number)
                yield tasks[number]


class _Task:
    def __init__(self, run: Run, index: int, copies: list[dict[SSAValue, torch.Tensor]], state: State) -> None:
        self.grid = run.grid
        self.rank, index = divmod(index, run.grid.count)
        self.indices = [int(i) for i in np.unravel_index(index, run.grid.sizes)]
        self.layer = run.layer
        self.copies, self.buffers = copies, copies[self.rank]
        self.state = state
        self.values: dict[SSAValue, torch.Tensor] = {}

    def run(self) -> None:
        for op in self.grid.body.ops:
            results = self.evaluate(op, *(self.values.get(value, torch.empty(0)) for value in op.operands))
            self.values.update(zip(op.results, results, strict=True))

    def share_of(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.chunk(len(self.copies), -1)[self.rank]

    def start(self, region: SSAValue) -> tuple[int, ...]:
        return task.view_of(region).at.data.eval(self.indices, [self.layer])

    def numbers(self, op: tile.IndexedOp, shape: Shape) -> list[torch.Tensor]:
        # Affine expressions evaluate on tensors as they do on numbers.
        places: list[Any] = [*self.indices, *torch.meshgrid(*map(torch.arange, shape), indexing="ij")]
        return [torch.as_tensor(index).expand(shape) for index in op.at.data.eval(places, [])]

    def evaluate(self, op: Operation, *inputs: torch.Tensor) -> list[torch.Tensor]:
        shape = shape_of(op.results[0]) if op.results else ()
        match op:
            case task.ViewOp():
                whole = self.buffers[op.buffer]
                if op.puts:
                    whole = self.share_of(whole)
                if op.mode.data == "update":
                    return [whole]
                spans = zip(self.start(op.view), shape, strict=True)
                return [whole[tuple(slice(start, start + size) for start, size in spans)]]
            case tile.LoadOp():
                rows = inputs[0].float().reshape(-1, min(shape[1], inputs[0].shape[-1]))
                return [rows.expand(shape[0], -1).clone()]
            case tile.GatherOp():
                table = self.buffers[task.view_of(op.table).buffer]  # its length may be known only now
                *layer, first, column = self.start(op.table)
                rows = table[tuple(layer)][first + inputs[1].flatten(), column : column + shape[1]]
                return [rows.float().expand(shape[0], -1)]
            case tile.IndexOp():
                return [self.numbers(op, shape)[0].float()]
            case tile.PickOp():
                return [inputs[0].flatten()[self.numbers(op, shape)[0]].float()]
            case tile.DotOp():
                numbers = self.numbers(op, (*shape, op.terms.value.data))
                left, right = (region.flatten()[n].float() for region, n in zip(inputs, numbers, strict=True))
                return [(left * right).sum(-1)]
            case tile.StoreOp():
                self.store(task.view_of(op.region), *inputs)
                return []
            case tile.ConstantOp():
                return [torch.full(shape, as_on_trip(op, self.layer).value.value.data)]
            case tile.ColumnsOp():
                return [(self.start(op.region)[-1] + torch.arange(inputs[0].shape[-1])).float().expand(shape[0], -1)]
            case tile.ReductionOp() if shape != shape_of(op.input):
                return [row_function(op, *inputs)[:, :1].expand(shape)]
            case tile.MapOp() | tile.ReductionOp() | tile.RotateHalfOp():
                return [row_function(op, *_same_width(inputs))]
            case tile.PadOp():
                return [F.pad(inputs[0], (0, shape[1] - inputs[0].shape[1]), value=op.value.value.data)]
            case tile.MatmulOp():
                x = _rounded(inputs[0].flatten(0, -2))
                return _same_width([x @ weight.flatten(0, -2).float().T for weight in inputs[1:]])
            case tile.TopKOp():
                return [torch_experts.top_k(inputs[0], shape[1], op.columns is not None).float()]
            case tile.ExpertsOp():
                x, choices, *weights = inputs
                shares = weights.pop() if op.sums else None
                return _same_width(
                    [torch_experts.experts(x.flatten(0, -2), w.flatten(0, -3), choices, shares) for w in weights]
                )
            case tile.AttentionOp():
                first, count = self.start(op.stripe)[3], shape_of(task.view_of(op.stripe).buffer)[3]
                parts = [self.attend(op, stripe, *inputs) for stripe in range(first, min(first + op.stripes, count))]
                return [torch.cat(results, dim=1) for results in zip(*parts, strict=True)]
            case tile.MergeOp():
                return [_merge(*inputs)[None]]
            case tile.MergeHeadsOp():
                return [_merge(inputs[0].reshape(shape[0], -1, shape[1]), inputs[1].reshape(shape[0], -1, 1))]
            case tile.ArgmaxOp():
                values, labels = _same_width(inputs)
                best = values.amax(-1, keepdim=True)
                return [best.expand(shape), labels.where(values == best, math.inf).amin(-1, keepdim=True).expand(shape)]
        raise AssertionError(op.name)

    def store(self, view: task.ViewOp, value: torch.Tensor, region: torch.Tensor) -> None:
        width = region.shape[-1]
        region.copy_(value.reshape(region.numel() // width, -1)[:, :width].reshape(region.shape))
        if view.puts:
            for buffers in self.copies:
                self.share_of(buffers[view.buffer]).copy_(self.share_of(self.buffers[view.buffer]))

    def attend(self, op: tile.AttentionOp, stripe: int, *inputs: torch.Tensor) -> list[torch.Tensor]:
        queries, key, value, caches, position, slot = inputs
        layer, _, head, _ = self.start(op.stripe)
        cache, pages = caches[layer, :, head : head + 1], self.state.page_table[int(slot)].long()
        stripes = shape_of(task.view_of(op.stripe).buffer)[3]
        own = torch.arange(int(position) + 1) // BLOCK_POSITIONS % stripes == stripe
        if own[-1]:
            paged_cache.write(cache, pages, position.flatten().long(), key[None], value[None])
        if (window := as_on_trip(op, self.layer).window) is not None:
            own[: -window.value.data] = False
        keys, values = (part[0, own].float() for part in paged_cache.read(cache, pages, len(own)))
        scores = capped(_rounded(queries) @ keys.T * op.scale.value.data, op.softcap)
        return [torch.softmax(scores, dim=-1) @ values, scores.logsumexp(-1, keepdim=True) / math.log(2)]


def _merge(averages: torch.Tensor, log_weights: torch.Tensor) -> torch.Tensor:
    return (torch.softmax(log_weights * math.log(2), dim=-2) * averages).sum(-2)


def _rounded(tile: torch.Tensor) -> torch.Tensor:
    return tile.bfloat16().float()


def _same_width(tiles: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    width = min(tile.shape[1] for tile in tiles)
    return [tile[:, :width] for tile in tiles]
