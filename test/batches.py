"""Kernels of several sizes on one cache."""

import torch

from mpk.checkpoint.checkpoint import Checkpoint
from mpk.dialects import program
from mpk.engine.building.kernels import with_rows
from mpk.passes import pipeline
from mpk.runtime.launch.token_loop import DecodeKernel
from mpk.runtime.state.storage import State, is_cache, symbols_in
from support import FEW_SMS, import_decode_step, random_model

CONTEXT = 640


class Batches:
    """One model's kernels for any number of rows, on one cache of random keys and values."""

    def __init__(self, config, slots, target=FEW_SMS, options=(), device="cpu", context=CONTEXT):
        checkpoint = Checkpoint(random_model(config))
        weights = dict(checkpoint.weights())
        self.imported, rope = import_decode_step(checkpoint.architecture)
        target.attach(self.imported)
        self.options = options
        self.state = State(weights | rope.compute(context), torch.device(device), slots, context)
        self.state.page_table.copy_(torch.randperm(self.state.pages).view(slots, -1))
        for op in filter(is_cache, symbols_in(program.entry_of(self.module(1)))):
            self.state[op].normal_()

    def module(self, rows, *options, requests=None, stage="sched"):
        module = with_rows(self.imported, rows, requests)
        passes = pipeline.with_options(pipeline.passes_up_to(stage), [*self.options, *options])
        return pipeline.run_passes(module, passes)

    def kernel(self, rows, *options):
        return DecodeKernel(self.module(rows, *options), self.state)
