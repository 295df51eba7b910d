"""What `mpk generate` and `mpk run` do with their parsed options."""

import json
import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import safetensors.torch

from mpk import text
from mpk.batching.loading import Loading
from mpk.batching.request import FinishReason
from mpk.batching.service import Settings
from mpk.batching.team import Team, follow, joined
from mpk.dialects import program
from mpk.errors import Error, expect_integer
from mpk.files import read_text, write_file
from mpk.importer.checkpoint import read_safetensors
from mpk.loader import load

CUT_SHORT = {
    "length": "stopped at the limit that --max-new-tokens sets; raise it for more",
    "context": "stopped because the context is full; --max-context sets its size",
}

_warn = logging.getLogger("mpk").warning


def generate(options: Namespace) -> None:
    lead_or_follow(_generate, options)


def lead_or_follow(command: Callable[[Namespace, Team | None], None], options: Namespace) -> None:
    """Under torchrun, only rank 0 runs the command. The others load their shards and follow it."""
    with joined(options.device) as team:
        if team and team.rank:
            follow(team, loading_for(options).engine(team))
        else:
            command(options, team)


def _generate(options: Namespace, team: Team | None) -> None:
    expect_integer("--max-new-tokens", options.max_new_tokens, 0)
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
        if not options.prompts:
            return _print_stream(service.stream(service.request(encoded[0], options.max_new_tokens, settings)))
        for number, tokens in enumerate(encoded, 1):
            try:
                service.encode(tokens)
            except Error as error:
                raise Error(f"prompt {number} of {options.prompts}: {error}") from None
        requests = [service.request(tokens, options.max_new_tokens, settings) for tokens in encoded]
        reasons = Counter[str]()
        for prompt, made in zip(prompts, service.complete(requests), strict=True):
            print(json.dumps({"prompt": prompt, "text": made.text, "finish_reason": made.finish_reason}), flush=True)
            reasons[made.finish_reason] += 1
        for reason, cause in CUT_SHORT.items():
            if reasons[reason]:
                _warn("%d of %d prompts %s", reasons[reason], len(prompts), cause)


def loading_for(options: Namespace) -> Loading:
    sizes = options.max_context, options.max_batch, options.gpu_memory
    rest = options.weights, options.checkpoint, options.default_batch
    return Loading(options.model, options.device, *sizes, *rest, tokenizer=options.tokenizer, revision=options.revision)


def run(options: Namespace) -> None:
    module, tensors = program.read(options.file), read_safetensors(options.inputs)
    function = program.entry_of(module)
    inputs, outputs = program.input_names(function), program.output_names(function)
    if missing := [name for name in inputs if name not in tensors]:
        raise Error(f"{options.inputs} has no tensor named '{missing[0]}'; the program takes {', '.join(inputs)}")
    if len(set(outputs)) < len(outputs):
        raise Error(f"the results of {options.file} need different names, but have {', '.join(outputs)}")
    results = load(module, tensors, options.device)(*(tensors[name] for name in inputs))
    named = zip(outputs, results if isinstance(results, tuple) else [results], strict=True)
    write_file(options.output, safetensors.torch.save({name: result.cpu() for name, result in named}))


def _print_stream(pieces: Generator[str, None, FinishReason]) -> None:
    with closing(pieces):
        try:
            while True:
                print(next(pieces), end="", flush=True)
        except StopIteration as end:
            print(flush=True)
            if end.value in CUT_SHORT:
                _warn(CUT_SHORT[end.value])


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
