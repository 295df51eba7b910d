"""The `mpk_loop` dialect: the loop over tokens that a kernel runs around its step.

It stands beside the step's function and is the same at every level, so passes rewrite only the function.
A launch gives it *requests*, each with a token, a position, a slot, sampling settings and a count of tokens wanted.
"""

from collections import Counter
from typing import TypeVar

from xdsl.dialects import func
from xdsl.dialects.builtin import FunctionType, IntegerAttr, ModuleOp, SymbolRefAttr, TensorType, i1, i32
from xdsl.ir import Block, Dialect, Operation, ParametrizedAttribute, Region, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition, operand_def, opt_operand_def, prop_def, region_def, result_def
from xdsl.traits import HasParent, IsolatedFromAbove, NoTerminator, Pure

from mpk.dialects import task, tensor
from mpk.dialects.syntax import OPS, Op, define
from mpk.dialects.types import DYNAMIC, FLOATS, tensor_type, types_text

ARGUMENTS = ("token", "position", "slot")
"""What a step is given for each row."""
INDICES, TRUTHS = tensor_type([DYNAMIC], i32), tensor_type([DYNAMIC], i1)
STEP_TYPE = (
    "take tokens, positions and slots as tensor<?xi32> and return logits and next tokens as "
    "(tensor<?xNxf32>, tensor<?xi32>)"
)
LONGEST_MATCH = 16
MAX_HISTORY = 2**16
"""Drafts are looked up in so many of the tokens that a request brings to a launch, and in those that it makes there."""

Kind = TypeVar("Kind", bound=Operation)


@irdl_attr_definition
class BatchType(ParametrizedAttribute, TypeAttribute):
    """A token, a position and a slot for each row of a step."""

    name = "mpk_loop.batch"


@irdl_attr_definition
class SegmentsType(ParametrizedAttribute, TypeAttribute):
    """A batch, with its rows grouped into segments."""

    name = "mpk_loop.segments"


@irdl_attr_definition
class PageTableType(ParametrizedAttribute, TypeAttribute):
    """For each slot, the pages of the KV caches that hold its positions."""

    name = "mpk_loop.page_table"


@define("mpk_loop.serve", NoTerminator(), IsolatedFromAbove(), HasParent(ModuleOp))
class ServeOp(Op):
    """One launch. It runs its phases in turn, again and again, until a commit leaves no request running.

    All phases call one function, which is the kernel's step.

    mpk_loop.serve {
      %pages = mpk_loop.page_table : !mpk_loop.page_table
      mpk_loop.phase { ... }
    }
    """

    body = region_def("single_block")

    @property
    def phases(self) -> list["PhaseOp"]:
        return [op for op in self.body.ops if isinstance(op, PhaseOp)]

    def each(self, kind: type[Kind]) -> list[Kind]:
        return [op for op in self.walk() if isinstance(op, kind)]

    def verify_(self) -> None:
        self.require(not self.body.block.args, "the region takes no arguments")
        for op in self.body.ops:
            self.require(isinstance(op, PhaseOp | PageTableOp), f"cannot hold {op.name}")
        self.require(self.phases, "needs an mpk_loop.phase")
        first, *others = self.each(CallOp)
        for call in others:
            self.require(call.step is first.step, f"a kernel has one step, not {first.callee} and {call.callee}")
        self.require(first.step and loop_of(first.step) is self, f"another loop calls {first.callee} already")


@define("mpk_loop.page_table", Pure(), HasParent(ServeOp))
class PageTableOp(Op):
    """The host's page table. No op writes it, so it holds for the whole launch, and the loader may read it at any time.

    %pages = mpk_loop.page_table : !mpk_loop.page_table
    """

    pages = result_def(PageTableType)


@define("mpk_loop.phase", NoTerminator(), HasParent(ServeOp))
class PhaseOp(Op):
    """One step and what follows from it. Each kind of op comes at most once, and `mpk_loop.commit` comes last.

    Everything in a phase happens before everything in the next.

    mpk_loop.phase { ... }
    """

    body = region_def("single_block")

    def verify_(self) -> None:
        self.require(not self.body.block.args, "the region takes no arguments")
        for op in self.body.ops:
            self.require(op.dialect_name() == "mpk_loop", f"cannot hold {op.name}")
        for name, count in Counter(op.name for op in self.body.ops).items():
            self.require(count == 1, f"holds {count} of {name}; give each a phase of its own")
        self.require(isinstance(self.body.block.last_op, CommitOp), "must end with mpk_loop.commit")


@define("mpk_loop.batch", HasParent(PhaseOp))
class BatchOp(Op):
    """The rows as the last commit left them, or at first as the host gave them.

    The requests come first. Any rows after them hold pieces of prompts, or are idle.

    %batch = mpk_loop.batch : !mpk_loop.batch
    """

    batch = result_def(BatchType)


@define("mpk_loop.look_up", HasParent(PhaseOp))
class LookUpOp(Op):
    """Follows each request's row with rows for its drafts, at the next positions. Those that have none are idle.

    It finds where the request's latest tokens came before: the longest match, up to `longest`, and of those the
    earliest. The drafts are what followed, repeated if that is too short. None lies beyond the tokens that are wanted.

    %drafted = mpk_loop.look_up %batch drafts(7) longest(4) : !mpk_loop.batch
    """

    drafts = prop_def(IntegerAttr)
    longest = prop_def(IntegerAttr)
    batch = operand_def(BatchType)
    drafted = result_def(BatchType)

    def verify_(self) -> None:
        self.require_positive("drafts", "longest")
        self.require(self.longest.value.data <= LONGEST_MATCH, f"longest may be at most {LONGEST_MATCH}")
        self.require(self.batch.has_one_use(), "the rest of the phase must take its rows, and not the batch's")
        phase = self.parent_op()
        assert isinstance(phase, PhaseOp)
        serve, commit = phase.parent_op(), phase.body.block.last_op
        self.require(isinstance(serve, ServeOp) and serve.phases == [phase], "its phase must be the only one")
        accepts = isinstance(commit, CommitOp) and isinstance(commit.tokens.owner, AcceptOp)
        self.require(accepts, "its phase must commit the tokens of an mpk_loop.accept")
        for step in (op.step for op in phase.body.ops if isinstance(op, CallOp) and op.step):
            rows, width = step.attributes.get(task.ROWS), self.drafts.value.data + 1
            fits = isinstance(rows, IntegerAttr) and rows.value.data % width == 0
            self.require(
                fits and step.attributes.get(task.REQUESTS) == rows,
                f"the step's {task.ROWS} and {task.REQUESTS} must be one multiple of {width}",
            )


@define("mpk_loop.segments", Pure(), HasParent(PhaseOp))
class SegmentsOp(Op):
    """Groups neighbouring rows that have one slot and consecutive positions.

    A step with `mpk.requests` needs them. In any other each row has a slot of its own, so there is nothing to find.

    %segments = mpk_loop.segments %batch : !mpk_loop.segments
    """

    batch = operand_def(BatchType)
    segments = result_def(SegmentsType)


@define("mpk_loop.call", HasParent(PhaseOp), head="callee")
class CallOp(Op):
    """Runs the step on the rows' tokens, positions and slots. It finds its KV caches, if it has any, by `pages`.

    %logits, %likeliest = mpk_loop.call @step %segments, %pages : tensor<?x256xf32>, tensor<?xi32>
    """

    callee = prop_def(SymbolRefAttr)
    rows = operand_def(BatchType | SegmentsType)
    pages = opt_operand_def(PageTableType)
    logits = result_def(TensorType)
    tokens = result_def(TensorType)

    @property
    def step(self) -> func.FuncOp | None:
        module = self.parent_op()
        while module is not None and not isinstance(module, ModuleOp):
            module = module.parent_op()
        functions = (op for op in module.ops if isinstance(op, func.FuncOp)) if module else ()
        return next((op for op in functions if SymbolRefAttr(op.sym_name) == self.callee), None)

    def verify_(self) -> None:
        step = self.step
        self.require(step is not None and step.body.blocks, f"there is no function {self.callee} with a body")
        assert step is not None
        kind = step.function_type
        self.require(is_step(kind), f"{self.callee} must {STEP_TYPE}, but its type is {kind}")
        self.require(
            tuple(self.result_types) == kind.outputs.data,
            f"{self.callee} returns {types_text(kind.outputs)}, not {types_text(self.result_types)}",
        )
        self.require(self.pages or not has_cache(step), f"{self.callee} has a KV cache, so it needs a page table")
        self.require(
            isinstance(self.rows.type, SegmentsType) or task.REQUESTS not in step.attributes,
            f"{self.callee} has {task.REQUESTS}, so it needs the batch's mpk_loop.segments",
        )


@define("mpk_loop.meet", HasParent(PhaseOp))
class MeetOp(Op):
    """All workers of all ranks meet. After it, one worker, a request's owner, sees all that the step wrote for it.

    Like an event it changes no value, and `mpk-verify-schedule` refuses a phase that lacks it.

    mpk_loop.meet
    """


@define("mpk_loop.sample", HasParent(PhaseOp))
class SampleOp(Op):
    """Draws each request's token from its logits, by its temperature, top-k and top-p.

    The noise depends only on the request's seed, its position and the token. `likeliest` must be the argmax of
    `logits`. A greedy request keeps it, and for the others the draw takes its place, so it can have no other use.

    %drawn = mpk_loop.sample %batch, %logits, %likeliest : tensor<?xi32>
    """

    batch = operand_def(BatchType)
    logits = operand_def(TensorType)
    likeliest = operand_def(TensorType)
    drawn = result_def(TensorType)

    def verify_(self) -> None:
        call = self.logits.owner
        self.require(
            isinstance(call, CallOp) and (self.logits, self.likeliest) == (call.logits, call.tokens),
            "needs the logits and then the tokens of an mpk_loop.call",
        )
        self.require(
            self.likeliest.has_one_use(), "draws in place of the likeliest tokens, so no other op can use them"
        )
        _expect_tokens(self, self.drawn)


@define("mpk_loop.is_stop", Pure(), HasParent(PhaseOp))
class IsStopOp(Op):
    """Whether each request's token is one of the launch's stop tokens.

    %ends = mpk_loop.is_stop %drawn : tensor<?xi1>
    """

    tokens = operand_def(TensorType)
    ends = result_def(TensorType)

    def verify_(self) -> None:
        _expect_tokens(self, self.tokens)
        self.require(self.ends.type == TRUTHS, f"the result must be {TRUTHS}, not {self.ends.type}")


@define("mpk_loop.accept", Pure(), HasParent(PhaseOp))
class AcceptOp(Op):
    """Keeps each request's first token, and each further one for as long as its row's draft is the token before.

    Those are the very tokens of plain decoding, at any temperature. The other rows' keys and values stay in the cache,
    but past the request's position, so nothing sees them before they are written again.

    %kept = mpk_loop.accept %drafted, %drawn : tensor<?xi32>
    """

    drafted = operand_def(BatchType)
    tokens = operand_def(TensorType)
    kept = result_def(TensorType)

    def verify_(self) -> None:
        self.require(isinstance(self.drafted.owner, LookUpOp), "needs the rows of an mpk_loop.look_up")
        for tokens in (self.tokens, self.kept):
            _expect_tokens(self, tokens)


@define("mpk_loop.commit", HasParent(PhaseOp))
class CommitOp(Op):
    """Gives the host each running request's token, and makes it that row's token at the next position.

    A request ends once it has all that it wanted, if the host has cancelled the launch, or if `ends` says so. After
    `mpk_loop.accept` it may have several tokens, which are committed in turn until it ends.

    mpk_loop.commit %batch, %drawn, %ends
    """

    batch = operand_def(BatchType)
    tokens = operand_def(TensorType)
    ends = opt_operand_def(TensorType)

    def verify_(self) -> None:
        _expect_tokens(self, self.tokens)
        self.require(not self.ends or isinstance(self.ends.owner, IsStopOp), "`ends` must come from mpk_loop.is_stop")


def _expect_tokens(op: Op, tokens: SSAValue) -> None:
    op.require(tokens.type == INDICES, f"tokens must be {INDICES}, not {tokens.type}")


def is_step(kind: FunctionType) -> bool:
    if list(kind.inputs) != [INDICES] * len(ARGUMENTS) or list(kind.outputs)[1:] != [INDICES]:
        return False
    logits = kind.outputs.data[0]
    return isinstance(logits, TensorType) and logits.get_shape()[:-1] == (DYNAMIC,) and logits.element_type in FLOATS


def has_cache(step: func.FuncOp) -> bool:
    return any(isinstance(op, tensor.CacheOp | task.CacheOp) for op in step.walk())


def samples(function: func.FuncOp) -> bool:
    serve = loop_of(function)
    return bool(serve and serve.each(SampleOp))


def rows_of_each(function: func.FuncOp) -> int:
    """How many a request has: more than 1 if it has drafts."""
    serve = loop_of(function)
    return 1 + sum(op.drafts.value.data for op in (serve.each(LookUpOp) if serve else ()))


def loop_of(function: func.FuncOp) -> ServeOp | None:
    """The loop that calls it, if it is a decode step."""
    loops = (op for op in (function.parent.ops if function.parent else ()) if isinstance(op, ServeOp))
    return next((loop for loop in loops if any(call.step is function for call in loop.each(CallOp))), None)


def plain_decoding(step: func.FuncOp) -> ServeOp:
    """The loop in which each step gives each request one token, greedy or sampled, up to a stop token."""
    tables = [PageTableOp((), [PageTableType()])] if has_cache(step) else []
    pages = tables[0].pages if tables else None
    batch = BatchOp((), [BatchType()])
    segments = SegmentsOp([batch.batch], [SegmentsType()])
    call = CallOp([segments.segments, pages], step.function_type.outputs.data, callee=step.sym_name.data)
    sample = SampleOp([batch.batch, *call.results], [INDICES])
    stop = IsStopOp([sample.drawn], [TRUTHS])
    ops = [batch, segments, call, MeetOp(), sample, stop, CommitOp([batch.batch, sample.drawn, stop.ends])]
    names = ["pages"] * len(tables) + ["batch", "segments", "logits", "likeliest", "drawn", "ends"]
    for value, name in zip((value for op in (*tables, *ops) for value in op.results), names, strict=True):
        value.name_hint = name
    return ServeOp(regions=[Region(Block([*tables, PhaseOp(regions=[Region(Block(ops))])]))])


MPK_LOOP = Dialect("mpk_loop", OPS["mpk_loop"], [BatchType, SegmentsType, PageTableType])
