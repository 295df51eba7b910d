"""Traces a transformers causal language model into one decode step, with no code for any architecture."""

from __future__ import annotations

import copy
import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, ModuleOp, StringAttr, UnitAttr, f32, i32, i64
from xdsl.ir import Block, Region, SSAValue

from mpk.dialects import program, task, tensor
from mpk.dialects.types import DYNAMIC, shape_of, tensor_type
from mpk.errors import Error, UnsupportedError, first_line
from mpk.importer import replacements
from mpk.importer.experts import trace_experts
from mpk.importer.graph import GraphImporter, Parameter
from mpk.importer.rope import RopeTables

IGNORED_ATTENTION_ARGUMENTS = {"position_ids", "use_cache", "cache_position", "sliding_window", "dropout"}
"""The window is judged from the mask instead: the argument can be missing, or contradict it."""
NOT_CAUSAL = "this model's attention is not causal, with or without a sliding window, which is all that mpk supports"


@torch.library.custom_op("mpk::attention", mutates_args=())
def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: int) -> torch.Tensor:
    raise NotImplementedError("mpk::attention exists only to be traced")


@_attention.register_fake
def _(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: int) -> torch.Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask on its way from the model to a layer."""

    function: Callable[..., torch.Tensor]

    def window(self, context: int) -> int | None:
        """How many positions a token sees, if not all before it."""
        keys, zero = torch.arange(context)[None], torch.tensor(0)
        window = int(self.function(zero, zero, keys[:, -1:], keys).sum())
        queries = torch.tensor([0, 1, window, window + 1, context // 2 + 1, context]).clamp(max=context - 1)[:, None]
        expected = (keys <= queries) & (keys > queries - window)
        if window == 0 or not bool((self.function(zero, zero, queries, keys) == expected).all()):
            raise UnsupportedError(NOT_CAUSAL)
        return window if window < context else None


@dataclass
class _Trace:
    """What the model tells transformers' attention hooks while it is traced."""

    layers: list[tuple[_Mask, dict[str, Any]]] = field(default_factory=list)

    def mask(self, mask_function: Callable[..., torch.Tensor], **_: object) -> _Mask:
        return _Mask(mask_function)

    def attention(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: object,
        scaling: float | None = None,
        softcap: float | None = None,
        **arguments: Any,
    ) -> tuple[torch.Tensor, None]:
        for name, argument in arguments.items():
            if name not in IGNORED_ATTENTION_ARGUMENTS and argument is not None and argument is not False:
                raise UnsupportedError(f"this model's attention takes '{name}', which mpk does not support yet")
        if not isinstance(attention_mask, _Mask) or not getattr(module, "is_causal", True):
            raise UnsupportedError(NOT_CAUSAL)
        scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
        self.layers.append((attention_mask, {"scale": scale, "softcap": softcap}))
        return _attention(query, key, value, len(self.layers) - 1), None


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
    replacements.graft(model, config)
    model.eval()
    return model


def import_decode_step(config: PreTrainedConfig, rows: int = 1) -> tuple[ModuleOp, RopeTables]:
    """A function from (tokens, positions, slots) to (logits, next tokens), and the maker of its RoPE tables."""
    model = build_on_meta(config)
    tables = RopeTables(model)
    trace_experts(model)
    length = _distinct_length(model)
    exported, attentions = _export(model, length)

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
        elif (scalar := _scalar(model, exported, spec)) is not None:
            block.add_op(constant := tensor.ConstantOp.scalar(scalar))
            inputs[nodes[spec.arg.name]] = constant.result
    importer = GraphImporter(block, length, inputs, attentions)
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


def _scalar(model: PreTrainedModel, exported: torch.export.ExportedProgram, spec: InputSpec) -> float | None:
    """The value of a constant, or of a buffer that no checkpoint holds, if it is one number and can be known."""
    name = str(spec.target)
    value = exported.constants.get(name)
    if (
        spec.kind == InputKind.BUFFER
        and not spec.persistent
        and model.get_buffer(name.removeprefix("model.")).ndim == 0
    ):
        # On the meta device it has no value, but the model knows how to initialise it.
        path, _, attribute = name.removeprefix("model.").rpartition(".")
        owner = copy.deepcopy(model.get_submodule(path))
        setattr(owner, attribute, torch.tensor(math.nan))
        model._init_weights(owner)
        value = getattr(owner, attribute)
    known = isinstance(value, torch.Tensor) and value.ndim == 0 and not value.is_meta and not value.isnan()
    return float(value) if known and isinstance(value, torch.Tensor) else None


def _register(trace: _Trace) -> None:
    AttentionInterface.register("mpk", trace.attention)
    AttentionMaskInterface.register("mpk", trace.mask)


def _distinct_length(model: PreTrainedModel) -> int:
    """A prime that divides no size in the model, so that the axis of tokens can be told by its length."""
    sizes = {size for parameter in model.parameters() for size in parameter.shape}
    primes = (n for n in itertools.count(11) if all(n % divisor for divisor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def _export(model: PreTrainedModel, length: int) -> tuple[torch.export.ExportedProgram, list[dict[str, Any]]]:
    """The graph, and the properties of each layer's attention."""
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
    windows = {mask: mask.window(context_limit(model.config)) for mask in {mask for mask, _ in trace.layers}}
    return exported, [{**properties, "window": windows[mask]} for mask, properties in trace.layers]


def context_limit(config: PreTrainedConfig) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 2048)
