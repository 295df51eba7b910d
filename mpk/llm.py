"""`mpk.LLM`: a compiled model, in terms of prompts and text."""

from __future__ import annotations

import gc
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, cast

import torch

from mpk import streaming, text
from mpk.engine import Engine
from mpk.errors import Error, expect_integer, is_integer
from mpk.importer.checkpoint import Checkpoint, Model
from mpk.passes.encode_weights import EncodeWeights
from mpk.runtime import devices
from mpk.runtime.decoding import Listener
from mpk.text import Messages, Prompt

DEFAULT_NEW_TOKENS = 64
CLOSED = "this LLM is closed; make a new one"

FinishReason = Literal["stop", "length", "context"]


@dataclass(frozen=True)
class Completion:
    text: str | None
    """What the model adds to the prompt, without special tokens. None if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, with the stop token if there was one."""
    finish_reason: FinishReason
    """What ended it: a stop token, `max_new_tokens`, or a full context."""


class LLM:
    """A causal language model, compiled and loaded. Decoding is greedy.

    `model` is a Hub id, a folder or a transformers model, which is never changed. `device` is "cuda", "cpu" or
    "emulator"; by default the GPU if it can be used. `max_context` bounds a prompt and its new tokens together,
    `max_batch` is how many prompts run at once, and `gpu_memory` caps the GPU memory used, in GB.
    `weights` is how they are stored: "bf16", or in fewer bytes "packed" (still exact), "fp8" or "int4".
    Threads may share an LLM; their requests take turns.
    """

    def __init__(
        self,
        model: Model | Checkpoint,
        device: str | None = None,
        max_context: int | None = None,
        *,
        max_batch: int = 1,
        gpu_memory: float | None = None,
        weights: str = "bf16",
    ) -> None:
        self._checkpoint = checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
        device = devices.choose(device)
        self._stop_tokens = checkpoint.stop_tokens()
        sources, options = checkpoint.weights(), [EncodeWeights(weights)]
        with devices.out_of_memory_as_error():
            engine = Engine(
                checkpoint.config,
                sources,
                device,
                context=max_context,
                rows=max_batch,
                gpu_memory=gpu_memory,
                options=options,
            )
        checkpoint.module = None  # so that the caller can free it
        self._engine: Engine | None = engine
        self._context, self._rows, self._vocabulary = engine.context, engine.rows, engine.vocabulary
        self._turn = threading.Lock()

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: int = DEFAULT_NEW_TOKENS) -> list[Completion]:
        """Continues each prompt, a string or a list of token ids. No chat template is applied."""
        listed = [prompts] if isinstance(prompts, str) else text.as_list(prompts, "prompts must be a list")
        if listed and is_integer(listed[0]):
            raise Error("generate takes a list of prompts; put this list of token ids in another list")
        encoded = [self._encode(prompt) for prompt in listed]
        wanted = [self._allowance(prompt, max_new_tokens) for prompt in encoded]
        made: list[list[int]] = []
        for start in range(0, len(encoded), self._rows):
            made += self._run(encoded[start : start + self._rows], wanted[start : start + self._rows])
        return [
            Completion(self._text(prompt, tokens), tokens, self._finish_reason(tokens, max_new_tokens))
            for prompt, tokens in zip(encoded, made, strict=True)
        ]

    def chat(
        self,
        messages: Messages,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
    ) -> Completion:
        """The reply to messages such as {"role": "user", "content": "Hello"}, by the model's chat template."""
        return self.generate([text.encode_chat(self._checkpoint, messages, chat_template_kwargs)], max_new_tokens)[0]

    def stream(
        self, prompt: Prompt | Messages, max_new_tokens: int = DEFAULT_NEW_TOKENS
    ) -> Generator[str, None, FinishReason]:
        """The text of `generate`, or for a list of messages that of `chat`, in pieces as it is made.

        Closing or dropping the iterator cancels the request. Its return value is the finish reason.
        """
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = text.encode_chat(self._checkpoint, cast(Messages, prompt))
        tokenizer, encoded = self._checkpoint.tokenizer(), self._encode(prompt)
        request = partial(self._run, [encoded], [self._allowance(encoded, max_new_tokens)])

        def pieces() -> Generator[str, None, FinishReason]:
            made: list[int] = []

            def shown(tokens: Iterator[int]) -> Iterator[int]:
                for token in tokens:
                    made.append(token)
                    if token not in self._stop_tokens:
                        yield token

            with closing(streaming.tokens_from(request)) as tokens:
                yield from text.decode(tokenizer, encoded, shown(tokens))
            return self._finish_reason(made, max_new_tokens)

        return pieces()

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """[len(token_ids), vocabulary] in float32 on the CPU, each row made by the compiled decode step."""
        tokens = self._encode(token_ids)
        with self._engine_in_turn() as engine:
            return engine.logits([tokens])[0]

    def close(self) -> None:
        """Ends the requests that are running, with an error, and frees the model's memory."""
        engine, self._engine = self._engine, None
        if engine is not None:
            with self._turn:
                engine.release()
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, prompt: object) -> list[int]:
        if self._engine is None:
            raise Error(CLOSED)
        tokens = text.encode(self._checkpoint, prompt) if isinstance(prompt, str) else prompt
        checked = text.token_ids(tokens, self._vocabulary)
        if len(checked) > self._context:
            raise Error(
                f"the prompt has {len(checked)} tokens, but the context holds {self._context}; "
                "shorten it, or raise max_context if the model allows"
            )
        return checked

    def _allowance(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        return min(expect_integer("max_new_tokens", max_new_tokens, 0), self._context - len(prompt))

    def _run(self, prompts: list[list[int]], wanted: list[int], listener: Listener | None = None) -> list[list[int]]:
        def goes_on(made: list[list[int]]) -> bool:
            if self._engine is None:
                raise Error(CLOSED)
            return listener is None or listener(made)

        with self._engine_in_turn() as engine:
            return engine.generate(prompts, wanted, self._stop_tokens, goes_on)

    @contextmanager
    def _engine_in_turn(self) -> Iterator[Engine]:
        with self._turn, devices.out_of_memory_as_error():
            if (engine := self._engine) is None:
                raise Error(CLOSED)
            yield engine

    def _text(self, prompt: list[int], tokens: list[int]) -> str | None:
        if not self._checkpoint.has_tokenizer():
            return None
        shown = [token for token in tokens if token not in self._stop_tokens]
        return "".join(text.decode(self._checkpoint.tokenizer(), prompt, shown))

    def _finish_reason(self, tokens: list[int], max_new_tokens: int) -> FinishReason:
        if tokens and tokens[-1] in self._stop_tokens:
            return "stop"
        return "length" if len(tokens) == max_new_tokens else "context"
