"""`mpk generate`."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from mpk.cli.main import PLAIN_NEW_TOKENS
from mpk.cli.starting import lead_or_follow, loading_for
from mpk.common.errors import Error, expect_integer
from mpk.common.files import read_text
from mpk.common.notices import warn
from mpk.engine.batching.request import FinishReason
from mpk.engine.batching.team import Team
from mpk.engine.service import Settings
from mpk.generation import text

CUT_SHORT = {
    "length": "stopped at the limit that --max-new-tokens sets; raise it for more",
    "context": "stopped because the context is full; --max-context sets its size",
}


def generate(options: Namespace) -> None:
    lead_or_follow(_generate, options)


def _generate(options: Namespace, team: Team | None) -> None:
    if (limit := options.max_new_tokens) is not None:
        expect_integer("--max-new-tokens", limit, 0)
    sampling = options.temperature, options.top_k, options.top_p, options.seed
    settings = Settings(*sampling, options.stop, options.stop_token_id)
    variables = _template_variables(options.chat_template_kwargs)
    prompts = _read_prompts(options.prompts) if options.prompts else [options.prompt]
    loading = loading_for(options)
    checkpoint = loading.checkpoint
    if checkpoint.tokenizer().chat_template and not options.raw:
        encoded = [text.encode_chat(checkpoint, [{"role": "user", "content": each}], variables) for each in prompts]
    elif variables:
        reason = "--raw skips it" if options.raw else f"{checkpoint.title} has none"
        raise Error(f"--chat-template-kwargs needs a chat template, but {reason}")
    else:
        encoded = [text.encode(checkpoint, prompt) for prompt in prompts]
    with closing(loading.service(team)) as service:
        if limit is None:
            limit = service.engine.context if isinstance(encoded[0], text.Chat) else PLAIN_NEW_TOKENS
        if not options.prompts:
            return _print_stream(service.stream(service.request(encoded[0], limit, settings)))
        for number, tokens in enumerate(encoded, 1):
            try:
                service.encode(tokens)
            except Error as error:
                raise Error(f"prompt {number} of {options.prompts}: {error}") from None
        requests = [service.request(tokens, limit, settings) for tokens in encoded]
        reasons = Counter[str]()
        for prompt, made in zip(prompts, service.complete(requests), strict=True):
            print(json.dumps({"prompt": prompt, "text": made.text, "finish_reason": made.finish_reason}), flush=True)
            reasons[made.finish_reason] += 1
        for reason, cause in CUT_SHORT.items():
            if reasons[reason]:
                warn("%d of %d prompts %s", reasons[reason], len(prompts), cause)


def _print_stream(pieces: Generator[str, None, FinishReason]) -> None:
    with closing(pieces):
        try:
            while True:
                print(next(pieces), end="", flush=True)
        except StopIteration as end:
            print(flush=True)
            if end.value in CUT_SHORT:
                warn(CUT_SHORT[end.value])


def _template_variables(given: str | None) -> dict[str, Any]:
    try:
        variables = {} if given is None else json.loads(given)
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise Error(f"""--chat-template-kwargs takes a JSON object such as '{{"name": false}}', not {given!r:.80}""")
    return variables


def _read_prompts(path: Path) -> list[str]:
    prompts = [line for line in read_text(path).split("\n") if line.strip()]
    if not prompts:
        raise Error(f"{path} holds no prompts; put one on each line")
    return prompts
