"""The routes, and the limits that guard them."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mpk.common.errors import Error
from mpk.engine.service import Service
from mpk.generation import text
from mpk.server.answers import Answer, ChatAnswer, Json
from mpk.server.bodies import Body, ChatBody, CompletionBody
from mpk.server.exchange import Exchange
from mpk.server.metrics import Metrics
from mpk.server.refusals import Refusal

BODY_BYTES = 256 * 1024
BODY_BYTES_PER_TOKEN = 32
"""A body may take this much more for each token of the context."""
BODY_SECONDS = 30


def create_app(service: Service, name: str, api_keys: list[str] | None, max_queue: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    metrics = Metrics(service.scheduler)
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "mpk"}
    _warm_up(service)

    @app.get("/health")
    async def health() -> Json:
        if service.scheduler.closed:
            raise Refusal(503, "the scheduler has stopped; restart the server")
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Json:
        _expect_model(asked, name)
        return model

    generate = partial(Generate, service, name, Capacity(service.engine.rows + max_queue), metrics)
    app.router.routes += [
        Route("/v1/completions", generate(CompletionBody, Answer), methods=["POST"]),
        Route("/v1/chat/completions", generate(ChatBody, ChatAnswer), methods=["POST"]),
    ]
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, _as_response)
    if api_keys is not None:
        app.add_middleware(RequireKey, api_keys)
    return app


class RequireKey:
    """Guards everything but /health. /metrics counts every client's tokens, so it takes the first key."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self.app = app
        self.digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, key = _credentials(scope)
        # Digests, so that the time taken does not tell a key's length either.
        given = hashlib.sha256(key.encode()).digest()
        matches = [hmac.compare_digest(given, digest) for digest in self.digests]
        answer = self.app
        if scope["path"] != "/health" and not (scheme == "bearer" and any(matches)):
            message = "the API key is wrong or missing; send it in the header 'Authorization: Bearer KEY'"
            answer = Refusal(401, message, code="invalid_api_key").response()
        elif scope["path"] == "/metrics" and not matches[0]:
            answer = Refusal(403, "/metrics covers every client; send the server's first API key").response()
        await answer(scope, receive, send)


def _credentials(scope: Scope) -> tuple[str, str]:
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    return scheme.lower(), key.strip()


@dataclass
class Capacity:
    """How many prompts may be in the server at once, running or waiting."""

    size: int
    taken: int = 0

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        if count > self.size:
            raise Refusal(400, f"this server takes at most {self.size} prompts at once, not {count}", param="prompt")
        if self.taken + count > self.size:
            raise Refusal(429, "the server's queue is full; try again shortly", code="rate_limit_exceeded")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


@dataclass(frozen=True)
class Generate:
    """Plain ASGI, so that one call spans a request from its first byte to its last, however it ends."""

    service: Service
    name: str
    capacity: Capacity
    metrics: Metrics
    body: type[Body]
    answer: type[Answer]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = "failed"
        try:
            raw = await self._read(Request(scope, receive))
            with self.capacity.take(1):
                answer, stream = await asyncio.to_thread(self._prepare, raw, _credentials(scope))
            with self.capacity.take(len(answer.requests)):
                outcome = await Exchange(self.service.scheduler, answer, self.metrics).run(scope, receive, send, stream)
        except ClientDisconnect:
            outcome = "cancelled"
        except Refusal:
            outcome = "refused"
            raise
        finally:
            self.metrics.outcomes[outcome].inc()

    async def _read(self, request: Request) -> bytes:
        limit, raw = BODY_BYTES + BODY_BYTES_PER_TOKEN * self.service.engine.context, bytearray()
        too_large = Refusal(413, f"the body is larger than {limit} bytes; shorten the prompt")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    raw += piece
                    if len(raw) > limit:
                        raise too_large
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} s") from None
        return bytes(raw)

    def _prepare(self, raw: bytes, credentials: tuple[str, str]) -> tuple[Answer, bool]:
        """Off the event loop, since a long prompt is slow to tokenize."""
        body = self.body.parse(raw)
        _expect_model(body.model, self.name)
        requests = body.requests(self.service, credentials)
        return self.answer(self.name, requests, body.stream_options.include_usage), body.stream


def _expect_model(asked: str | None, name: str) -> None:
    if asked not in (None, name):
        message = f"there is no model {asked!r:.100}; this server has '{name}'"
        raise Refusal(404, message, param="model", code="model_not_found")


def _warm_up(service: Service) -> None:
    """A tokenizer sets itself up on first use, which is not safe in several threads, and a template compiles."""
    text.encode(service.checkpoint, "a")
    with suppress(Error):
        text.encode_chat(service.checkpoint, [{"role": "user", "content": "a"}])


async def _as_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = Refusal(
            error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.100}"
        ).response()
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, Refusal) else Refusal.of_failure(error)).response()
