"""A new op inside a model's megakernel: python examples/custom_op.py [cpu | emulator | cuda]"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import mpk

star_relu = mpk.custom_op("""
    def star_relu(x):
        positive = relu(x)
        return 0.8944 * positive ** 2 - 0.4472
""")

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 200, "initializer_range": 0.1}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)).requires_grad_(False)
for layer in model.model.layers:
    layer.mlp.act_fn = star_relu

prompt = [3, 141, 59, 26, 53, 58]
with mpk.LLM(model, device=sys.argv[1] if sys.argv[1:] else "cpu") as llm:
    logits = llm.logits(prompt)

expected = model(torch.tensor([prompt])).logits[0]  # the op runs eagerly here
error = (logits - expected).norm() / expected.norm()
assert error < 0.03, "the kernel differs from transformers by more than bfloat16's rounding"
print(f"With star_relu in the kernel, the logits are within {error:.2%} of transformers' in float32")
