"""Between text and token ids. Every prompt is checked here, because a kernel trusts the ids that it is given."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mpk.errors import Error, first_line, is_integer
from mpk.importer.checkpoint import Checkpoint

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What a tokenizer makes of the first bytes of a character."""


def as_list(items: object, expected: str) -> list[Any]:
    """A list, tuple, array or tensor as a list."""
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise Error(f"{expected}, but got a value of type {type(items).__name__}")
    return list(items)


def token_ids(tokens: object, vocabulary: int) -> list[int]:
    listed = as_list(tokens, "a prompt is a string or a list of token ids")
    if not listed:
        raise Error("the prompt is empty; the model needs at least one token to go on from")
    for token in listed:
        if not is_integer(token) or not 0 <= token < vocabulary:
            raise Error(f"this model's token ids are integers from 0 to {vocabulary - 1}, but got {token!r:.40}")
    return [int(token) for token in listed]


def encode(checkpoint: Checkpoint, text: str, *, add_special_tokens: bool = True) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"character {error.start + 1} of the prompt is not valid Unicode; give it as UTF-8") from None
    tokens: list[int] = checkpoint.tokenizer().encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return tokens


def encode_chat(checkpoint: Checkpoint, messages: Messages, options: Mapping[str, Any] | None = None) -> list[int]:
    expected = "a chat is a list of messages such as {'role': 'user', 'content': 'Hello'}"
    messages = as_list(messages, expected)
    for message in messages or [messages]:
        if not isinstance(message, Mapping) or "role" not in message or not message.keys() & {"content", "tool_calls"}:
            raise Error(f"{expected}, but got {message!r:.80}")
    tokenizer = checkpoint.tokenizer()
    if not tokenizer.chat_template:
        raise Error(f"{checkpoint.title} has no chat template; give it a plain prompt instead")
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, **{"add_generation_prompt": True, **(options or {})}
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise Error(f"the model's chat template refuses these messages: {first_line(error)}") from None
    return encode(checkpoint, text, add_special_tokens=False)


def decode(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add to `prompt`, in pieces that hold whole characters."""

    def text_of(ids: list[int]) -> str:
        text: str = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    def added() -> str:
        before, after = text_of(told), text_of(told + waiting)
        return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071

    # A token's text depends on what comes before it: some tokenizers drop a space at the start.
    told, waiting = list(prompt), list[int]()
    for token in tokens:
        waiting.append(token)
        if (piece := added()) and not piece.endswith(UNFINISHED):
            yield piece
            told, waiting = waiting, []
    if piece := added().rstrip(UNFINISHED):
        yield piece
