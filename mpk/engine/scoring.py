"""The logprobs of a prompt's tokens, from a kernel that gives every row logits."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from mpk.engine.building.kernels import Build
from mpk.runtime.interpret.decoding import Segment
from mpk.runtime.interpret.processing import Score
from mpk.runtime.launch.token_loop import DecodeKernel
from mpk.runtime.state.storage import State


class Scorer:
    """Few users need that kernel, so it is built at the first call, on a thread of its own."""

    def __init__(self, build: Callable[[], Build], state: State) -> None:
        self._build, self._state = build, state
        self._building: Future[Build] | None = None
        self.kernel: DecodeKernel | None = None

    def is_ready(self, patience: float | None) -> bool:
        """Waits for up to so many seconds. After an error, the next call tries again."""
        if self.kernel is None:
            if self._building is None:
                threads = ThreadPoolExecutor(1)
                self._building = threads.submit(self._build)
                threads.shutdown(wait=False)
            if wait([self._building], patience).done:
                built, self._building = self._building, None
                schedule, source, cubin = built.result()
                self.kernel = DecodeKernel(schedule, self._state, source, cubin)
        return self.kernel is not None

    def score(self, piece: Segment, targets: Sequence[int], alternatives: int) -> list[Score]:
        self.is_ready(None)
        assert self.kernel is not None
        return self.kernel.score(piece, targets, alternatives)
