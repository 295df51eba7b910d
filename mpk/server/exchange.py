"""An accepted request, from the scheduler to its client."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mpk.common.errors import Error
from mpk.engine.batching.request import Completion, Update
from mpk.engine.batching.scheduler import Scheduler
from mpk.server.answers import Answer, Json
from mpk.server.metrics import Metrics
from mpk.server.refusals import Refusal

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange:
    def __init__(self, scheduler: Scheduler, answer: Answer, metrics: Metrics) -> None:
        self.scheduler = scheduler
        self.answer = answer
        self.metrics = metrics
        self.updates: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()

    async def run(self, scope: Scope, receive: Receive, send: Send, stream: bool) -> str:
        """Returns "finished" or "failed", or raises ClientDisconnect."""
        loop, watcher = asyncio.get_running_loop(), asyncio.create_task(self._watch(receive))

        def report(index: int, update: Update) -> None:
            loop.call_soon_threadsafe(self.updates.put_nowait, (index, update))

        try:
            for index, request in enumerate(self.answer.requests):
                self.scheduler.submit(request, partial(report, index))
            if stream:
                await self._stream(send)
            else:
                async for _ in self._coalesced():
                    pass
                await Response(json.dumps(self.answer.whole()), media_type="application/json")(scope, receive, send)
            return "finished"
        except Refusal as failure:
            await (_send_events(send, [failure.body()], end="") if stream else failure.response()(scope, receive, send))
            return "failed"
        finally:
            watcher.cancel()
            for request in self.answer.requests:
                self.scheduler.cancel(request)
            self.metrics.count_tokens(self.answer.requests)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.updates.put_nowait((0, ClientDisconnect()))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        await _send_events(send, self.answer.first_chunks())
        async for updates in self._coalesced():
            await _send_events(send, [self.answer.chunk(index, update) for index, update in updates])
        await _send_events(send, self.answer.last_chunks(), end="data: [DONE]\n\n")

    async def _coalesced(self) -> AsyncIterator[list[tuple[int, str | Completion]]]:
        """All that came while the last events were sent, with each prompt's text in one piece, and then its ending."""
        began, unfinished, is_first = time.perf_counter(), len(self.answer.requests), True
        while unfinished:
            arrived = [await self.updates.get(), *(self.updates.get_nowait() for _ in range(self.updates.qsize()))]
            texts: dict[int, str] = {}
            endings = []
            for index, update in arrived:
                if isinstance(update, str):
                    texts[index] = texts.get(index, "") + update
                elif isinstance(update, Completion):
                    endings.append((index, update))
                elif isinstance(update, ClientDisconnect):
                    raise update
                else:
                    details = None if isinstance(update, Error) else update
                    logging.getLogger("uvicorn.error").error("a request failed: %s", update, exc_info=details)
                    raise Refusal.of_failure(update)
            if is_first:
                self.metrics.first_text.observe(time.perf_counter() - began)
            unfinished, is_first = unfinished - len(endings), False
            yield [*texts.items(), *endings]
        self.metrics.duration.observe(time.perf_counter() - began)


async def _send_events(send: Send, events: Sequence[Json], end: str | None = None) -> None:
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + (end or "")
    await send({"type": "http.response.body", "body": body.encode(), "more_body": end is None})
