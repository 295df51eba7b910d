"""Speculative decoding: the ops that add rows of drafts to a batch, and the one that keeps those that were right."""

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, TensorType, i32
from xdsl.irdl import operand_def, opt_operand_def, prop_def, result_def
from xdsl.traits import HasParent, Pure

from mpk.dialects import task, tensor
from mpk.dialects.loop.base import (
    BatchOp,
    BatchType,
    CallOp,
    CommitOp,
    PhaseOp,
    ServeOp,
    expect_tokens,
    loop_of,
    serve_of,
)
from mpk.dialects.syntax import Op, define
from mpk.dialects.types import shape_of, tensor_type
from mpk.dialects.worker import MAX_BATCH

LONGEST_MATCH = 16
MAX_HISTORY = 2**16
"""Drafts are looked up in so many of the tokens that a request brings to a launch, and in those that it makes there."""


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
        serve = phase.parent_op()
        self.require(isinstance(serve, ServeOp) and serve.phases == [phase], "its phase must be the only one")
        _expect_checked(self, phase)


@define("mpk_loop.blanks", HasParent(PhaseOp))
class BlanksOp(Op):
    """Follows each request's row with so many `drafts` of one `token`, which a drafter is to fill in all at once.

    None lies beyond the tokens that are wanted.

    %block = mpk_loop.blanks %batch drafts(15) token(151669) : !mpk_loop.batch
    """

    drafts = prop_def(IntegerAttr)
    token = prop_def(IntegerAttr)
    batch = operand_def(BatchType)
    block = result_def(BatchType)

    def verify_(self) -> None:
        self.require_positive("drafts")
        self.require(self.batch.has_one_use(), "the rest of the phase must take its rows, and not the batch's")
        phase, vocabulary = self.parent_op(), serve_of(self).vocabulary
        assert isinstance(phase, PhaseOp)
        self.require(phase.drafts and phase.count == 1, "needs a phase of one trip that ends with mpk_loop.propose")
        self.require(0 <= self.token.value.data < vocabulary, f"the token must be one of the step's {vocabulary}")


@define("mpk_loop.propose", HasParent(PhaseOp))
class ProposeOp(Op):
    """Ends a drafter's phase. It draws from each request's last row, and adds a row with that draft to the batch.

    A request gets up to so many `drafts`. One more trip adds none, but leaves the last draft in the drafter's caches.
    After `mpk_loop.blanks`, each blank becomes the draw from its own row instead. No draft lies beyond the tokens that
    are wanted. A draw has the noise with which `mpk_loop.sample` will draw that token, so similar logits agree.
    A drafter with a vocabulary of its own needs `names`, a weight that holds the step's number for each of its tokens.

    mpk_loop.propose %batch, %logits, %likeliest, %names drafts(4)
    """

    drafts = prop_def(IntegerAttr)
    batch = operand_def(BatchType)
    logits = operand_def(TensorType)
    likeliest = operand_def(TensorType)
    names = opt_operand_def(TensorType)

    @property
    def fills_blanks(self) -> bool:
        return isinstance(self.batch.owner, BlanksOp)

    def verify_(self) -> None:
        call, serve = self.logits.owner, serve_of(self)
        self.require(
            isinstance(call, CallOp) and (self.logits, self.likeliest) == (call.logits, call.tokens),
            "needs the logits and then the tokens of an mpk_loop.call",
        )
        self.require(
            [phase.drafts for phase in serve.phases] == [True, False],
            "its phase must be the first of two, and the second must check the drafts",
        )
        self.require_positive("drafts")
        size, count, source = shape_of(self.logits)[-1], self.drafts.value.data, self.batch.owner
        made = (
            [source.drafts.value.data] if isinstance(source, BlanksOp) else [serve.phases[0].count - n for n in (0, 1)]
        )
        self.require(count in made, f"has {count} drafts, but its phase makes {made[0]}")
        if self.names:
            table = tensor_type([size], i32)
            fits = isinstance(self.names.owner, tensor.WeightOp) and self.names.type == table
            self.require(fits, f"names must be an mpk.weight of {table}")
        else:
            self.require(size == serve.vocabulary, f"needs names, since it has {size} tokens, not {serve.vocabulary}")
        _expect_checked(self, serve.phases[1])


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
        proposed = serve_of(self).each(ProposeOp) and isinstance(self.drafted.owner, BatchOp)
        self.require(
            proposed or isinstance(self.drafted.owner, LookUpOp),
            "needs the rows of an mpk_loop.look_up, or a batch that an mpk_loop.propose has added to",
        )
        for tokens in (self.tokens, self.kept):
            expect_tokens(self, tokens)


def _expect_checked(op: Op, phase: PhaseOp) -> None:
    """That `phase` keeps the right ones of the op's drafts, and that every step has a row for each."""
    commit, serve = phase.body.block.last_op, serve_of(op)
    accepts = isinstance(commit, CommitOp) and isinstance(commit.tokens.owner, AcceptOp)
    op.require(
        accepts,
        f"{'its' if op.parent_op() is phase else 'the next'} phase must commit the tokens of an mpk_loop.accept",
    )
    width, rows = _width(serve), serve.steps[0].attributes.get(task.ROWS)
    fits = isinstance(rows, IntegerAttr) and rows.value.data % width == 0 and rows.value.data <= MAX_BATCH
    op.require(
        fits and all(step.attributes.get(name) == rows for step in serve.steps for name in (task.ROWS, task.REQUESTS)),
        f"the step's {task.ROWS} and {task.REQUESTS} must be one multiple of {width}, up to {MAX_BATCH}",
    )


def _width(serve: ServeOp) -> int:
    return 1 + sum(op.drafts.value.data for op in serve.walk() if isinstance(op, LookUpOp | ProposeOp))


def rows_of_each(function: func.FuncOp) -> int:
    """How many a request has: more than 1 if it has drafts."""
    serve = loop_of(function)
    return _width(serve) if serve else 1
