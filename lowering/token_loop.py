"""Prints an `mpk_loop.serve` as the end of a kernel: calls into include/mpk/loop/, one for each op that does work."""

from mpk.dialects import loop, tile
from mpk.dialects.types import shape_of
from mpk.lowering.layout import KernelLayout


class LoopPrinter:
    def __init__(self, serve: loop.ServeOp, layout: KernelLayout) -> None:
        self.serve = serve
        self.results = [layout.buffers[buffer] for buffer in layout.result_buffers()]
        self.lists_pieces = any(isinstance(op, tile.SegmentAttentionOp) for op in layout.function.walk())

    def headers(self) -> set[str]:
        headers = {"loop/sample": loop.SampleOp, "loop/drafts": loop.LookUpOp}
        return {header for header, kind in headers.items() if self.serve.each(kind)}

    def lines(self) -> list[str]:
        """Whether a phase runs is known only as it begins, so the first one's beginning also closes the loop."""
        first, *others = self.serve.phases
        body = self.work(first)
        for phase in others:
            body += [f"if (!{self.beginning(phase)}) break;", *self.work(phase)]
        return [
            "if (!start_token_loop(launch, fetch, serve)) return;",
            "Worker worker = {{}, uint32_t(launch.epoch)};",
            *(
                f"const auto {name} = strided(buffers.{buffer.name}, {buffer.strides[0]});"
                for name, buffer in zip(("logits", "tokens"), self.results, strict=True)
            ),
            f"{self.kind()} loop(launch);",
            f"{self.beginning(first)};",
            "do {",
            *(f"  {line}" for line in body),
            f"}} while ({self.beginning(first)});",
        ]

    def kind(self) -> str:
        """Drafts are looked up as a step begins, and accepted as it is committed."""
        for op in self.serve.each(loop.LookUpOp):
            return f"DraftLoop<{op.drafts.value.data + 1}, {op.longest.value.data}>"
        return "TokenLoop"

    def beginning(self, phase: loop.PhaseOp) -> str:
        """The batch and its segments. With those and the launch's page table, the loader can start on the caches."""
        segments = self.lists_pieces and any(isinstance(op, loop.SegmentsOp) for op in phase.body.ops)
        return "loop.begin_step<kPieceRows>()" if segments else "loop.begin_step()"

    def work(self, phase: loop.PhaseOp) -> list[str]:
        lines = []
        for op in phase.body.ops:
            match op:
                case loop.CallOp():
                    lines.append("compute(worker);")
                case loop.MeetOp():
                    lines.append("loop.meet(worker);")
                case loop.SampleOp():
                    lines.append(f"sample_rows<{shape_of(op.logits)[-1]}>(launch, loop, worker, logits, tokens);")
                case loop.CommitOp():  # each owner applies the stop rule to its own token, as it decides
                    lines.append(f"loop.commit</*EndsAtStop=*/{str(op.ends is not None).lower()}>(worker, tokens);")
        return lines
