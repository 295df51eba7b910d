"""Errors in OpenAI's shape."""

import json
from typing import Any

from fastapi import Response

from mpk.common.errors import Error

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of_failure(cls, error: BaseException) -> "Refusal":
        """Only mpk's own messages are meant for users."""
        return cls(500, str(error) if isinstance(error, Error) else "the server failed; its log says why")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, HEADERS.get(self.status), "application/json")
