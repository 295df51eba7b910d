"""Speculative decoding with no second model: drafts are looked up in each request's own tokens."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.rewriter import InsertPoint, Rewriter

from mpk.common.errors import Error, expect_integer
from mpk.dialects import loop, program, task
from mpk.dialects.target import Target
from mpk.dialects.worker import MAX_BATCH
from mpk.passes.base import FunctionPass

MAX_DRAFTS = 31


@dataclass(frozen=True)
class DraftNgrams(FunctionPass):
    """Has a token loop check `tokens` drafts for each request in every step. They follow a match of up to `longest`.

    The step gets a row for each of them, and so becomes one of segments.
    """

    name = "mpk-draft-ngrams"
    level = "tensor"

    tokens: int = 7
    longest: int = 4

    def __post_init__(self) -> None:
        expect_integer("draft_tokens", self.tokens, 1, MAX_DRAFTS)
        expect_integer(f"{self.name}: longest", self.longest, 1, loop.LONGEST_MATCH)

    @property
    def width(self) -> int:
        """The rows of a request."""
        return self.tokens + 1

    def run(self, function: func.FuncOp, target: Target) -> None:
        if not (serve := loop.loop_of(function)):
            return
        if len(serve.phases) > 1 or program.has_segments(function) or not serve.each(loop.SegmentsOp):
            raise Error(f"{self.name} needs a loop of one phase with mpk_loop.segments, and no {task.REQUESTS}")
        if (rows := program.rows_of(function) * self.width) > MAX_BATCH:
            raise Error(f"{self.name}: the drafts need {rows} rows, but at most {MAX_BATCH} make tokens; draft fewer")
        function.attributes[task.ROWS] = function.attributes[task.REQUESTS] = IntegerAttr(rows, i64)

        (batch,), (commit,) = serve.each(loop.BatchOp), serve.each(loop.CommitOp)
        look_up = loop.LookUpOp([batch.batch], [loop.BatchType()], drafts=self.tokens, longest=self.longest)
        batch.batch.replace_uses_with_if(look_up.drafted, lambda use: use.operation is not look_up)
        accept = loop.AcceptOp([look_up.drafted, commit.tokens], [loop.INDICES])
        commit.operands[1] = accept.kept
        look_up.drafted.name_hint, accept.kept.name_hint = "drafted", "kept"
        Rewriter.insert_op(look_up, InsertPoint.after(batch))
        Rewriter.insert_op(accept, InsertPoint.before(commit))
