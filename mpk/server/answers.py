"""Answers in OpenAI's shapes, whole and as a stream's chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from mpk.engine.batching.request import Completion, Request

Json = dict[str, Any]


class Answer:
    """That of /v1/completions."""

    ID = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, model: str, requests: Sequence[Request], streams_usage: bool) -> None:
        self.requests = requests
        self.streams_usage = streams_usage
        self.head = {"id": f"{self.ID}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        made = [request.completion() for request in self.requests]
        choices = [_choice(index, self._whole_text(each.text or ""), each) for index, each in enumerate(made)]
        return {**self.head, "object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        return []

    def chunk(self, index: int, update: str | Completion) -> Json:
        text, ending = (update, None) if isinstance(update, str) else ("", update)
        return self._chunk_of([_choice(index, self._added_text(text), ending)])

    def last_chunks(self) -> list[Json]:
        return [self._chunk_of([]) | {"usage": self._usage()}] if self.streams_usage else []

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _added_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_of(self, choices: list[Json]) -> Json:
        return {**self.head, "object": self.CHUNK, "choices": choices} | ({"usage": None} if self.streams_usage else {})

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self.requests)
        made = sum(len(request.tokens) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(request.reused for request in self.requests)},
        }


class ChatAnswer(Answer):
    ID = "chatcmpl"
    WHOLE, CHUNK = "chat.completion", "chat.completion.chunk"

    def first_chunks(self) -> list[Json]:
        return [self._chunk_of([_choice(0, {"delta": {"role": "assistant", "content": ""}}, None)])]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _added_text(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}


def _choice(index: int, content: Json, ending: Completion | None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": ending and ending.finish_reason}
