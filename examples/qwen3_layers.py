"""Qwen3, layer by layer, checked against transformers: python examples/qwen3_layers.py [cpu | emulator | cuda]"""

import sys

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import mpk


def build(kernel, model, tokens, caches):
    """`caches` is [layer, keys or values, request, position, KV head, size]."""
    config, attach, eps = model.config, kernel.attach_input, model.config.rms_norm_eps
    queries, keys = (config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads))
    widths = config.hidden_size, queries + 2 * keys, queries, 2 * config.intermediate_size, config.vocab_size
    x, qkv, heads, gate_up, logits = (kernel.new_tensor((len(tokens), width)) for width in widths)
    weights = {name.removesuffix(".weight"): weight for name, weight in model.named_parameters(remove_duplicate=False)}
    cos, sin = model.model.rotary_emb(caches.new_ones(1).float(), torch.arange(caches.shape[3]).to(tokens)[None])
    rope = attach(cos[0], "cos"), attach(sin[0], "sin")

    kernel.embed_layer(attach(tokens, "tokens"), attach(weights["model.embed_tokens"], "embedding"), x)
    for n, (k_cache, v_cache) in enumerate(caches):
        w = {name.split(".")[-1]: attach(t, name.split(".")[-1]) for name, t in weights.items() if f".{n}." in name}
        w_qkv = kernel.fuse_tensors([w["q_proj"], w["k_proj"], w["v_proj"]], 0, config.num_key_value_heads, "qkv")
        kernel.rmsnorm_linear_layer(x, w["input_layernorm"], w_qkv, qkv, eps=eps)
        kernel.attention_layer(qkv, attach(k_cache), attach(v_cache), w["q_norm"], w["k_norm"], *rope, heads, eps=eps)
        kernel.linear_with_residual_layer(heads, w["o_proj"], residual=x, output=x)
        w_gate_up = kernel.fuse_tensors([w["gate_proj"], w["up_proj"]], 0, 1, "gate_up")
        kernel.rmsnorm_linear_layer(x, w["post_attention_layernorm"], w_gate_up, gate_up, eps=eps)
        kernel.silu_mul_linear_with_residual_layer(gate_up, w["down_proj"], residual=x, output=x)
    norm, head = attach(weights["model.norm"], "norm"), attach(weights["lm_head"], "lm_head")
    kernel.rmsnorm_linear_layer(x, norm, head, logits, eps=eps)
    kernel.argmax_layer(logits, kernel.new_tensor((len(tokens), 1), dtype=mpk.int64))


if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "vocab_size": 200, "initializer_range": 0.15}
    config = Qwen3Config(num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = Qwen3ForCausalLM._from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    step, tokens, caches = torch.tensor([5]), torch.randint(200, (1, 16)), torch.zeros(3, 2, 1, 16, 2, 32).bfloat16()
    _, prefill = model(tokens[:, :5]).to_tuple()
    for cache, prefilled in zip(caches, prefill.layers, strict=True):
        cache[:, :, :5] = torch.stack([prefilled.keys, prefilled.values]).transpose(2, 3)

    kernel = mpk.PersistentKernel(meta_tensors=[step, tokens], device=sys.argv[1] if sys.argv[1:] else "cpu")
    build(kernel, model, tokens, caches)
    kernel.compile()
    kernel()

    scores = model.float()(tokens[:, :-1]).logits[0, 5:]
    shortfall = scores.amax(1) - scores.gather(1, tokens[0, 6:, None])[:, 0]
    assert step == 15 and shortfall.max() < 0.1, "each token is transformers' first choice, or within rounding of it"
    print("The kernel's tokens follow transformers:", tokens[0, 6:].tolist())
