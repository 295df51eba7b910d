"""Traces a transformers causal language model into one decode step, with no code for any architecture."""

from __future__ import annotations

import copy
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, ModuleOp, StringAttr, UnitAttr, f32, i32, i64
from xdsl.ir import Block, Region, SSAValue

from mpk.dialects import program, task, tensor
from mpk.dialects.shapes import DYNAMIC, shape_of, tensor_type
from mpk.errors import Error, UnsupportedError, first_line
from mpk.importer.graph import GraphImporter, Parameter
from mpk.importer.rope import RopeTables

IGNORED_ATTENTION_ARGUMENTS = {"position_ids", "use_cache", "cache_position", "sliding_window", "dropout"}
"""The window is judged from the mask instead: the argument can be missing, or contradict it."""


@torch.library.custom_op("mpk::attention", mutates_args=())
def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: int, scale: float) -> torch.Tensor:
    raise NotImplementedError("mpk::attention exists only to be traced")


@_attention.register_fake
def _(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: int, scale: float) -> torch.Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@dataclass
class _Trace:
    """What the model tells transformers' attention hooks while it is traced."""

    masks: list[Callable[..., torch.Tensor]] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)

    def mask(self, mask_function: Callable[..., torch.Tensor], **_: object) -> None:
        self.masks.append(mask_function)

    def attention(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        scaling: float | None = None,
        **arguments: Any,
    ) -> tuple[torch.Tensor, None]:
        for name, argument in arguments.items():
            if name not in IGNORED_ATTENTION_ARGUMENTS and argument is not None and argument is not False:
                raise UnsupportedError(f"this model's attention takes '{name}', which mpk does not support yet")
        if attention_mask is not None or not self.masks or not getattr(module, "is_causal", True):
            raise UnsupportedError("this model's attention is not plainly causal, which is all that mpk supports yet")
        self.layers.append(len(self.layers))
        scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
        return _attention(query, key, value, self.layers[-1], scale), None


_tracing = threading.Lock()


class _Step(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
        mask = torch.ones_like(tokens)
        return self.model(input_ids=tokens, position_ids=positions, attention_mask=mask, use_cache=False).logits


def build_on_meta(config: PreTrainedConfig) -> PreTrainedModel:
    """The real module, with no memory behind its weights."""
    _register(_Trace())
    try:
        with torch.device("meta"):
            options = {"dtype": torch.bfloat16, "attn_implementation": "mpk", "trust_remote_code": False}
            model: PreTrainedModel = AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)
    except Exception as error:
        raise UnsupportedError(
            f"transformers cannot build '{config.model_type}' as a causal language model with its attention "
            f"interface: {first_line(error)}"
        ) from None
    model.eval()
    return model


def import_decode_step(config: PreTrainedConfig, rows: int = 1) -> tuple[ModuleOp, RopeTables]:
    """A function from (tokens, positions, slots) to (logits, next tokens), and the maker of its RoPE tables."""
    model = build_on_meta(config)
    tables = RopeTables(model)
    length = _distinct_length(model)
    exported = _export(model, length)

    block = Block(arg_types=[tensor_type([DYNAMIC], i32)] * 3)
    names = ("tokens", "positions", "slots")
    for argument, name in zip(block.args, names, strict=True):
        argument.name_hint = name
    nodes = {node.name: node for node in exported.graph.nodes}
    user_inputs = iter(block.args)
    inputs: dict[torch.fx.Node, SSAValue | Parameter] = {}
    for spec in exported.graph_signature.input_specs:
        if spec.kind == InputKind.PARAMETER:
            inputs[nodes[spec.arg.name]] = Parameter(str(spec.target).removeprefix("model."))
        elif spec.kind == InputKind.USER_INPUT:
            inputs[nodes[spec.arg.name]] = next(user_inputs)
    importer = GraphImporter(block, length, inputs)
    output = importer.run(exported.graph.output_node().all_input_nodes[-1])
    logits = importer.add(tensor.MapOp.of([output], [tensor_type(shape_of(output), f32)], function="cast"))
    chosen = importer.add(tensor.ArgmaxOp.of([logits], [tensor_type([DYNAMIC], i32)]))
    block.add_op(func.ReturnOp(logits, chosen))

    function = func.FuncOp(
        "decode_step",
        (block.arg_types, [logits.type, chosen.type]),
        Region(block),
        res_attrs=ArrayAttr(DictionaryAttr({program.NAME: StringAttr(name)}) for name in ("logits", "next_tokens")),
    )
    function.attributes |= {program.DECODE: UnitAttr(), task.ROWS: IntegerAttr(rows, i64)}
    module = ModuleOp([function])
    program.verify(module)
    return module, tables


def _register(trace: _Trace) -> None:
    AttentionInterface.register("mpk", trace.attention)
    AttentionMaskInterface.register("mpk", trace.mask)


def _distinct_length(model: PreTrainedModel) -> int:
    """A prime that divides no size in the model, so that the axis of tokens can be told by its length."""
    sizes = {size for parameter in model.parameters() for size in parameter.shape}
    primes = (n for n in itertools.count(11) if all(n % divisor for divisor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def _export(model: PreTrainedModel, length: int) -> torch.export.ExportedProgram:
    trace = _Trace()
    # Two tensors, or the tracer takes them for one input.
    examples = tuple(torch.zeros(1, length, dtype=torch.long, device="meta") for _ in range(2))
    try:
        with _tracing, torch.no_grad():
            _register(trace)
            exported = torch.export.export(_Step(model), examples, strict=False)
    except Error:
        raise
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot trace {type(model).__name__}: {first_line(error)}") from None
    config = model.config.get_text_config()
    if len(trace.layers) != config.num_hidden_layers:
        raise UnsupportedError(
            f"{type(model).__name__} has {config.num_hidden_layers} layers but {len(trace.layers)} calls of "
            "transformers' attention interface; mpk needs one in each layer"
        )
    for mask in trace.masks:
        _expect_causal(mask, context_limit(model.config))
    return exported


def context_limit(config: PreTrainedConfig) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 2048)


def _expect_causal(mask: Callable[..., torch.Tensor], context: int) -> None:
    queries, keys = torch.tensor([[0], [context // 2], [context - 1]]), torch.arange(context)[None]
    zero = torch.tensor(0)
    if not bool((mask(zero, zero, queries, keys) == (keys <= queries)).all()):
        raise UnsupportedError(
            "this model's attention has a sliding window or another mask that is not plainly causal, "
            "which is all that mpk supports yet"
        )
