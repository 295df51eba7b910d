"""Keeps users' text in a chat from becoming the tokens that mark its turns.

A chat is rendered a second time, with stand-ins for each of the users' characters that could be part of a control
token. The control tokens that are left in that text are the template's own, however it trims, cuts or joins strings.
"""

import dataclasses
import re
import secrets
from collections.abc import Mapping, Sequence, Set
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import AddedToken, Tokenizer

from mpk.common.errors import Error

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "observation")
"""Some templates build a control token from a role: '<|' + role + '|>'."""
STAND_INS = range(0xD800, 0xE000)
"""Surrogates, which no valid text holds."""
NOTHING = "(?!)"
CANNOT_KEEP = "the messages spell {}, which {} cannot keep as text; take it out"


class ControlTokens:
    """The special tokens, and the added ones in brackets that the template spells, such as <tool_response>."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        special = {token.content for token in self._added.values() if token.special} | {*tokenizer.all_special_tokens}
        self._ids = {
            name: number
            for number, token in self._added.items()
            if (name := token.content).strip()
            and (name in special or (re.fullmatch(r"[<\[].+[>\]]", name) and name in template))
        }
        # Any text that the vocabulary cannot spell rightly becomes the unknown token.
        self._names = {number: name for name, number in self._ids.items() if number != tokenizer.unk_token_id}
        self._secret = secrets.token_hex(16)
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or NOTHING)
        self._spelled = "\n".join(self._ids).lower()

        letters = {*"".join(self._ids), *self._spelled, *self._spelled.upper()}
        self._hide_all = dict(zip((ord(each) for each in letters if each.strip()), STAND_INS, strict=False))
        edges = {ord(name.strip()[end]) for name in self._ids for end in (0, -1)}
        self._hide_edges = {edge: self._hide_all[edge] for edge in edges}
        self._reveal = {stand_in: letter for letter, stand_in in self._hide_all.items()}

        self._words = {*ROLES, *re.findall(r"""(?<=['"])\w+(?=['"])""", template)} - self._ids.keys()
        tags = {f"<{slash}{name}>" for name in re.findall(r"</([\w:]+)>", template) for slash in ("", "/")} - special
        self._tags = re.compile(f"({'|'.join(tags) or NOTHING})")

    def mask_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """A reply keeps paired tags such as <think>: the model wrote them, and the template looks for them."""
        masked: dict[str, Any] = self.mask(message)
        if message["role"] == "assistant" and "content" in message:
            masked["content"] = self.mask(message["content"], keep_tags=True)
        return masked

    def mask(self, value: Any, keep_tags: bool = False) -> Any:
        if isinstance(value, str):
            if value in self._words:  # the template compares with these
                return value
            if value.strip().lower() in self._spelled:  # the template may put it between a token's brackets
                return value.translate(self._hide_all)
            pieces = self._tags.split(value) if keep_tags else [value]
            pieces[::2] = [piece.translate(self._hide_edges) for piece in pieces[::2]]
            return "".join(pieces)
        if isinstance(value, Mapping):
            return {self._mask_key(key): self.mask(each, keep_tags) for key, each in value.items()}
        if isinstance(value, list | tuple | Set):
            return [self.mask(each, keep_tags) for each in value]
        if dataclasses.is_dataclass(value) or hasattr(value, "model_dump"):
            return self.mask(vars(value), keep_tags)
        return value

    def _mask_key(self, key: Any) -> Any:
        is_field = isinstance(key, str) and key.isidentifier() and not self._pattern.search(key)
        return key if is_field else self.mask(key)

    def all_from_template(self, text: str, tokens: Sequence[int], masked: str) -> bool:
        """The tokens count too, since a normalizer can make a control token of other characters."""
        written = self._pattern.findall(masked)
        allowed = sum(self._ids[name] in self._names for name in written)
        return self._pattern.findall(text) == written and sum(token in self._names for token in tokens) <= allowed

    def encode(self, masked: str) -> list[int]:
        aliased, numbers = self._aliased
        text = self._pattern.sub(lambda match: self._alias(match[0]), masked).translate(self._reveal)
        tokens = aliased.encode(text).ids
        if forged := self._names.keys() & set(tokens) - numbers.keys():
            raise Error(CANNOT_KEEP.format(f"{self._names[min(forged)]!r}", "the tokenizer"))
        return [numbers.get(token, token) for token in tokens]

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """The tokenizer with secret aliases for its control tokens, and the true ids of its added tokens."""
        if not self._tokenizer.is_fast:
            raise Error(CANNOT_KEEP.format("a control token", "a tokenizer with no tokenizer.json"))
        backend = self._tokenizer.backend_tokenizer
        aliased = Tokenizer(backend.model)
        aliased.normalizer, aliased.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = {
            number: AddedToken(self._alias(token.content), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token.content in self._ids
            else token
            for number, token in self._added.items()
        }
        aliased.add_tokens(list(added.values()))
        return aliased, {aliased.token_to_id(token.content): number for number, token in added.items()}

    def _alias(self, name: str) -> str:
        return f"<{self._secret}{self._ids[name]}>"


@lru_cache(maxsize=4)
def control_tokens(tokenizer: Any, template: str) -> ControlTokens:
    return ControlTokens(tokenizer, template)
