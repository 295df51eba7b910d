"""A queue of requests in which submissions take turns."""

from collections import OrderedDict
from collections.abc import Iterator

from mpk.engine.batching.request import Request


class RoundRobin:
    def __init__(self) -> None:
        self._queues: OrderedDict[object, OrderedDict[Request, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        """The first is the one that `pop` gives."""
        return (request for queue in self._queues.values() for request in queue)

    def add(self, request: Request) -> None:
        self._queues.setdefault(request.submission, OrderedDict())[request] = None
        self._count += 1

    def discard(self, request: Request) -> None:
        if request in (queue := self._queues.get(request.submission, OrderedDict())):
            del queue[request]
            self._count -= 1
            if not queue:
                del self._queues[request.submission]

    def pop(self) -> Request:
        request = next(iter(self))
        self._queues.move_to_end(request.submission)
        self.discard(request)
        return request
