"""The options that a request's body may hold, and the requests that it stands for."""

import codecs
import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from mpk.common.errors import Error, first_line
from mpk.engine.batching.request import Request, together
from mpk.engine.service import Service, Settings
from mpk.generation import text
from mpk.server.refusals import Refusal

MAX_PROMPTS = 128
NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0, 0.0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "metadata": [{}],
    "min_p": [0, 0.0],
    "modalities": [["text"]],
    "n": [1],
    "parallel_tool_calls": [True, False],
    "presence_penalty": [0, 0.0],
    "repetition_penalty": [1, 1.0],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}
"""Options that are not supported, with the values that ask for nothing. The type counts: logprobs=0 asks for some."""


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            given = {name: value for name, value in given.items() if value is not None}
            # One is enough to name, and there may be thousands.
            for name in [name for name in given if name not in cls.model_fields][1:]:
                del given[name]
        return given


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Strict):
    """What both endpoints take. `Settings` checks the values of its own fields."""

    PROMPT: ClassVar[str]

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Any = 1.0
    top_k: Any = 0
    top_p: Any = 1.0
    seed: Any = None
    stop: Any = None
    stop_token_ids: Any = None
    user: str | None = None
    cache_salt: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            given = from_json(raw.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise Refusal(400, f"the body is not valid JSON: {first_line(error)}") from None
        if not isinstance(given, dict):
            raise Refusal(400, "the body must be a JSON object")
        for name, values in NEUTRAL.items():
            if any(type(given.get(name)) is type(value) and given[name] == value for value in values):
                del given[name]
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        name = ".".join(map(str, problem["loc"]))[:100]
        if problem["type"] == "extra_forbidden":
            message = f"mpk does not support '{name}'; leave it out"
            raise Refusal(400, message, param=name, code="unsupported_parameter")
        raise Refusal(400, f"{name}: {problem['msg']}", param=name)

    def requests(self, service: Service, credentials: tuple[str, str]) -> list[Request]:
        scope = json.dumps([credentials, self.cache_salt, self.user])
        try:
            settings = Settings(self.temperature, self.top_k, self.top_p, self.seed, self.stop, self.stop_token_ids)
            return together([self._request(service, prompt, settings, scope) for prompt in self.prompts(service)])
        except text.TooLongError as error:
            raise Refusal(400, str(error), param=self.PROMPT, code="context_length_exceeded") from None
        except Error as error:
            # A setting's message starts with its name.
            name = str(error).removeprefix("each of ").partition(" ")[0]
            raise Refusal(400, str(error), param=name if name in Body.model_fields else self.PROMPT) from None

    def prompts(self, service: Service) -> Iterator[list[Any]]:
        """Each as a list, which is yet to be checked."""
        raise NotImplementedError

    def _request(self, service: Service, prompt: list[Any], settings: Settings, scope: str) -> Request:
        context = service.engine.context
        wanted = max(context - len(prompt), 1) if self.max_tokens is None else self.max_tokens
        if len(prompt) + wanted > context:
            raise text.TooLongError(
                f"the prompt is too long: the context holds {context} tokens, but the prompt has {len(prompt)} and "
                f"the answer may take {wanted}; shorten the prompt or lower max_tokens"
            )
        return service.request(prompt, wanted, settings, scope)


class CompletionBody(Body):
    PROMPT = "prompt"

    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16

    def prompts(self, service: Service) -> Iterator[list[Any]]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        listed = self.prompt if several else [self.prompt]
        if len(listed) > MAX_PROMPTS:
            raise Error(f"a request takes at most {MAX_PROMPTS} prompts, not {len(listed)}")
        return (text.as_tokens(service.checkpoint, each, service.engine.context) for each in listed)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        named = {} if self.name is None else {"name": self.name}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class ChatBody(Body):
    PROMPT = "messages"

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.max_tokens is None:
            self.max_tokens = self.max_completion_tokens
        elif self.max_completion_tokens not in (None, self.max_tokens):
            raise Refusal(400, "max_tokens and max_completion_tokens differ; give one of them", param="max_tokens")
        return self

    def prompts(self, service: Service) -> Iterator[list[Any]]:
        if names := text.template_arguments(service.checkpoint, self.chat_template_kwargs):
            message = text.NOT_A_VARIABLE.format(min(names))
            raise Refusal(400, message, param="chat_template_kwargs", code="unsupported_parameter")
        messages = [message.for_template() for message in self.messages]
        yield text.encode_chat(service.checkpoint, messages, self.chat_template_kwargs, service.engine.context)
