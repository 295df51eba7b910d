"""Random models, and the test of correctness that every executor must pass."""

import copy
import re
from contextlib import contextmanager
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, GPT2Config, PreTrainedTokenizerFast

from mpk.checkpoint.checkpoint import Checkpoint
from mpk.dialects import program, sched
from mpk.dialects.target import Target
from mpk.engine.engine import Engine, EngineOptions
from mpk.frontend.causal_lm.decode_step import import_trace
from mpk.frontend.causal_lm.trace import DecodeStep
from mpk.frontend.causal_lm.wrappers import auto_class
from mpk.lowering.cuda import KernelPrinter
from mpk.lowering.layout import KernelLayout
from mpk.passes import pipeline
from mpk.runtime.launch.kernel import Kernel

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples" / "rmsnorm_linear.mlir"

ERROR_RATIO = 1.5
"""Our error against float32 may be this many times that of transformers in bfloat16."""

FEW_SMS = Target(90, 4, 227 * 1024)
"""The emulator's time grows with the workers."""


def tiny_config(family, **changes):
    common = {"vocab_size": 203, "bos_token_id": None, "eos_token_id": None}
    if family == "gpt2":
        return GPT2Config(**common | {"n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 128} | changes)
    sizes = {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "intermediate_size": 104,
        "max_position_embeddings": 128,
    }
    return AutoConfig.for_model(family, **common | sizes | changes)


def tiny_wrapper(family, **changes):
    """A multimodal config, with a tiny decoder and towers of one layer. Its last tokens are the placeholders."""
    settings = AutoConfig.for_model(family).to_dict()
    small = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_heads": 2,
    }
    small |= {"depth": 1, "embed_dim": 32, "out_hidden_size": 64, "head_dim": 16, "deepstack_visual_indexes": [0]}
    for name, tower in settings.items():
        if name.endswith("_config") and name != "text_config" and tower:
            settings[name] = {key: small.get(key, value) for key, value in tower.items() if key != "layer_types"}
    text = tiny_config(settings["text_config"]["model_type"], pad_token_id=0, **changes)
    marks = [name for name in settings if re.fullmatch(r"(image|video|audio)_token_(id|index)", name)]
    settings |= {name: text.vocab_size - 1 - index for index, name in enumerate(marks)}
    return AutoConfig.for_model(**settings | {"text_config": text.to_dict()})


def published_config(name):
    return AutoConfig.from_pretrained(ROOT / "benchmarks" / "models" / name)


def byte_tokenizer():
    """One token for each byte, so that most characters take several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}{{ opening | default('bot:') }}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)


def import_decode_step(architecture, rows=1):
    """The IR, and the maker of its RoPE tables."""
    step = DecodeStep(architecture)
    return import_trace(step.trace(), rows), step.rope


def random_model(config, seed=0, device="cpu", eager=False, auto=None):
    """A float32 model whose weights are exact in bfloat16, with no ones or zeros to hide a fault behind."""
    torch.manual_seed(seed)
    options = {"attn_implementation": "eager"} if eager else {}  # transformers' default ignores a soft cap
    with torch.device(device):
        model = (auto or auto_class(config)).from_config(copy.deepcopy(config), dtype=torch.float32, **options).eval()
    with torch.no_grad():
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 1:
                    weight.normal_(0.0 if name == "bias" else 1.0, 0.3)
                else:  # unit variance out, so that scores spread well beyond uniform attention
                    weight.normal_(0, weight.shape[0 if type(module).__name__ == "Conv1D" else -1] ** -0.5)
                weight.copy_(weight.bfloat16())
    return model


def small_model(**changes):
    """On the GPU, and large enough to give all SMs work."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64, "max_position_embeddings": 4096}
    return random_model(tiny_config("qwen3", vocab_size=5003, **sizes | changes), device="cuda")


def engine_for(model, device, ranks=None, **options):
    checkpoint = Checkpoint(model)
    weights = checkpoint.weights()
    return Engine(checkpoint.architecture, weights, device, EngineOptions(**options), ranks)


def random_tokens(model, *shape, seed=0):
    return torch.randint(
        model.config.get_text_config().vocab_size, shape, generator=torch.Generator().manual_seed(seed)
    ).tolist()


def in_bfloat16(model):
    """`.to(bfloat16)` would also round RoPE's frequencies, which transformers does not do when it loads."""
    with torch.device(model.device):
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.bfloat16).eval()
    twin.load_state_dict(model.state_dict())
    return twin


def reference_logits(model, sequences, start=0):
    with torch.no_grad():
        tokens = torch.tensor(sequences, device=model.device)
        kept = tokens.shape[1] - start
        return model(tokens, logits_to_keep=kept).logits[:, -kept:].float().cpu()


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def assert_follows(model, sequences, logits):
    """`logits` are those of each sequence's last positions. Returns our error and transformers' own."""
    start = len(sequences[0]) - logits.shape[1]
    exact = reference_logits(model, sequences, start)
    ours = relative_error(logits, exact)
    theirs = relative_error(reference_logits(in_bfloat16(model), sequences, start), exact)
    assert ours <= ERROR_RATIO * theirs, f"our error is {ours:.3g}; transformers' in bfloat16 is {theirs:.3g}"
    return ours, theirs


def generate_and_replay(engine, model, prompt_length=21, steps=8):
    """Generates after a prefill, then replays those tokens step by step. Returns the sequences and their logits."""
    prompts = random_tokens(model, engine.rows, prompt_length)
    made = engine.generate(prompts, [steps] * engine.rows)
    sequences = [prompt + tokens[:-1] for prompt, tokens in zip(prompts, made, strict=True)]
    logits = engine.logits(sequences, prefilled=prompt_length - 1)
    assert logits.argmax(-1).tolist() == made
    return sequences, logits


def assert_correct(engine, model, prompt_length=21, steps=8):
    return assert_follows(model, *generate_and_replay(engine, model, prompt_length, steps))


def example_tensors():
    """The example's inputs and weights by name, and its result in float32."""
    torch.manual_seed(0)
    x, gain, weight = (
        (3 * torch.randn(2, 256)).bfloat16(),
        torch.randn(256).bfloat16(),
        torch.randn(384, 256).bfloat16(),
    )
    exact = torch.nn.functional.rms_norm(x.float(), [256], gain.float(), 1e-6) @ weight.float().T
    return {"x": x, "gain": gain, "weight": weight}, exact


def assert_example_result(y):
    tensors, exact = example_tensors()
    theirs = torch.nn.functional.rms_norm(tensors["x"], [256], tensors["gain"], 1e-6) @ tensors["weight"].T
    assert (y.shape, y.dtype) == (theirs.shape, theirs.dtype)
    assert relative_error(y.cpu(), exact) <= ERROR_RATIO * relative_error(theirs, exact)


@contextmanager
def deadlocked(engine, options=()):
    """Meanwhile the engine's kernel runs its first grid last. It keeps its own buffers, tags and counters."""
    module = pipeline.run_passes(engine.fused.clone(), pipeline.with_options(pipeline.passes_up_to("sched"), options))
    schedule = sched.schedule_of(program.entry_of(module))
    schedule.body.block.add_op(schedule.body.block.detach_op(schedule.runs[0]))
    broken = Kernel(module, engine.state, source=KernelPrinter(KernelLayout(module)).source())
    sound, engine.decoder.launcher = engine.decoder.launcher, broken.launcher
    try:
        yield
    finally:
        engine.decoder.launcher = sound
