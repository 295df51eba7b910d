"""A Qwen3 written as Mirage MPK's programs are: keyword arguments, grids, a padded head and a two-part argmax."""

import json
import re
import runpy
from types import SimpleNamespace

import pytest
import torch

import mpk
from mpk.dialects import program
from mpk.dialects.target import Target
from mpk.engine.building import cached_ir
from support import FEW_SMS, ROOT, assert_follows, in_bfloat16, random_model, reference_logits, tiny_config

LAYERS, PROMPT, LENGTH = 3, 18, 24
META = [torch.zeros(1, dtype=torch.int32), torch.zeros(1, 4, dtype=torch.long)]
HINTS = {"grid_dim": (96, 1, 1), "block_dim": (128, 1, 1)}


@pytest.fixture(scope="module")
def exact():
    return random_model(tiny_config("qwen3", num_hidden_layers=LAYERS))


def qwen3(exact, device="cpu", requests=1, logits=None, names=lambda n: f"layer_{n}", **options):
    """Prefilled by torch. With `logits`, the layers end there."""
    model, config = in_bfloat16(exact), exact.config
    tokens = torch.randint(config.vocab_size, (requests, LENGTH), generator=torch.Generator().manual_seed(0))
    step = options.pop("step", torch.tensor([PROMPT], dtype=torch.int32))
    caches = torch.full((LAYERS, 2, requests, LENGTH + 3, 2, 32), torch.nan, dtype=torch.bfloat16)
    caches[:, :, :, :PROMPT] = caches_of(model, tokens[:, :PROMPT])
    kernel = mpk.PersistentKernel(1, 0, FEW_SMS.sms, 0, 0, [step, tokens], device=device, **options)

    def attach(tensor, name):
        return kernel.attach_input(torch_tensor=tensor, name=name)

    def new(name, *dims, **more):
        return kernel.new_tensor(dims=(requests, *dims), name=name, **more)

    tables = model.model.rotary_emb(caches, torch.arange(LENGTH)[None])
    cos, sin = attach(tables[0][0], "cos"), attach(tables[1][0], "sin")
    x, qkv, heads, mid = new("x", 64), new("qkv", 256), new("heads", 128), new("mid", 208)
    partial, summed = new("partial", 64, io_category="nvshmem_tensor"), new("summed", 64, dtype=mpk.bfloat16)
    buffer = kernel.new_tensor((1, requests, 64), name="buffer", io_category="nvshmem_tensor")
    given = attach(torch.zeros(requests, 1, dtype=torch.long), "input_token")
    kernel.embed_layer(input=given, weight=attach(model.model.embed_tokens.weight, "embed_tokens"), output=x, **HINTS)
    for n, layer in enumerate(model.model.layers):
        parts = {path.split(".")[-2]: weight for path, weight in layer.named_parameters()}
        w = SimpleNamespace(**{part: attach(weight, f"{names(n)}_{part}") for part, weight in parts.items()})
        fused = kernel.fuse_tensors(inputs=[w.q_proj, w.k_proj, w.v_proj], fused_dim=0, num_groups=2, name=names(n))
        kernel.rmsnorm_linear_layer(input=x, weight_norm=w.input_layernorm, weight_linear=fused, output=qkv, **HINTS)
        own = {"k_cache": attach(caches[n, 0], "k"), "v_cache": attach(caches[n, 1], "v")}
        own |= {"q_norm": w.q_norm, "k_norm": w.k_norm, "cos_pos_embed": cos, "sin_pos_embed": sin}
        kernel.attention_layer(input=qkv, output=heads, **own, **HINTS)
        kernel.linear_with_residual_layer(input=heads, weight=w.o_proj, residual=x, output=partial, **HINTS)
        kernel.allreduce_layer(input=partial, buffer=buffer, output=summed, **HINTS)
        fused = kernel.fuse_tensors([w.gate_proj, w.up_proj], 0, 1, "gate_up")
        kernel.rmsnorm_linear_layer(summed, w.post_attention_layernorm, fused, mid)
        kernel.silu_mul_linear_with_residual_layer(input=mid, weight=w.down_proj, residual=summed, output=x, **HINTS)
    norm = attach(model.model.norm.weight, "norm")
    chosen = torch.zeros(1, requests, dtype=torch.long)
    # The padding would win at every step, if it could.
    padded = torch.cat([model.lm_head.weight, 9 * model.lm_head.weight]).detach()
    if logits is None:
        head = attach(padded, "lm_head")
        scores, pair = new("scores", head.dim(0)), (new("values", 96), new("indices", 96, dtype=mpk.int64))
        kernel.rmsnorm_linear_layer(x, norm, head, scores)
        kernel.argmax_partial_layer(input=scores, output=pair, **HINTS)
        kernel.argmax_reduce_layer(input=pair, output=attach(chosen, "chosen"), **HINTS)
    else:
        kernel.rmsnorm_linear_layer(x, norm, attach(model.lm_head.weight, "lm_head"), attach(logits, "logits"))
    return SimpleNamespace(
        kernel=kernel, model=model, step=step, tokens=tokens, caches=caches, chosen=chosen, head=padded
    )


def caches_of(model, tokens):
    with torch.no_grad():
        layers = model(tokens).to_tuple()[1].layers
    return torch.stack([torch.stack([layer.keys, layer.values]) for layer in layers]).transpose(3, 4)


def ran(run):
    run.kernel.compile()
    run.kernel()
    return run


def assert_greedy(exact, tokens, start):
    scores = reference_logits(exact, [tokens[:-1].tolist()], start)[0]
    assert (scores.amax(1) - scores.gather(1, tokens[start + 1 :, None])[:, 0]).max() < 0.05


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_call_decodes_each_request_from_its_step_and_fills_its_caches(exact, device):
    starts = [PROMPT, 15]
    run = ran(qwen3(exact, device, requests=2, step=torch.tensor(starts)))
    assert run.step.tolist() == [LENGTH - 1] * 2 and torch.equal(run.chosen[0], run.tokens[:, -1])
    for tokens, start in zip(run.tokens, starts, strict=True):
        assert_greedy(exact, tokens, start)
    expected = caches_of(exact, run.tokens[:, :-1])
    torch.testing.assert_close(run.caches[:, :, :, : LENGTH - 1].float(), expected, atol=0.15, rtol=0.03)
    assert run.caches[:, :, :, LENGTH - 1 :].isnan().all()

    first = run.tokens.clone()
    run.tokens[1, 21:], run.step[1] = 0, 20  # one request goes back, and the other has no room left
    run.kernel()
    assert torch.equal(run.tokens, first) and run.step.tolist() == [LENGTH - 1] * 2


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_without_an_argmax_a_call_is_one_step_whose_logits_follow_transformers(exact, device):
    logits = torch.zeros(1, exact.config.vocab_size)
    run, steps = qwen3(exact, device, logits=logits), []
    run.kernel.compile()
    for position in range(PROMPT, LENGTH):
        run.kernel()
        assert run.step == position
        run.step += 1
        steps.append(logits.clone())
    assert_follows(exact, run.tokens.tolist(), torch.stack(steps, dim=1))


def test_it_stops_at_eos_or_max_seq_length_and_resumes(exact):
    whole = ran(qwen3(exact)).tokens
    short = ran(qwen3(exact, max_seq_length=PROMPT + 3))
    assert short.step == PROMPT + 2 and short.tokens[0, PROMPT + 3] != whole[0, PROMPT + 3]
    stopped = ran(qwen3(exact, eos_token_id=int(whole[0, PROMPT + 2])))
    assert stopped.step == PROMPT + 2 and torch.equal(stopped.tokens, short.tokens)
    stopped.kernel()
    assert torch.equal(stopped.tokens, whole)


def test_attached_weights_are_the_kernels_own_memory(exact):
    with torch.inference_mode():
        run = qwen3(exact)
        before = {name: weight.clone() for name, weight in run.model.named_parameters()}
        first = ran(run).tokens.clone()
        assert all(torch.equal(weight, before[name]) for name, weight in run.model.named_parameters())
        for projection in (run.model.model.layers[1].self_attn.v_proj, run.model.model.layers[2].mlp.up_proj):
            projection.weight.mul_(-8)
            run.step.fill_(PROMPT)
            run.kernel()
            assert not torch.equal(run.tokens, first)
            projection.weight.div_(-8)
    run.kernel.finalize()
    assert all(torch.equal(weight, before[name]) for name, weight in run.model.named_parameters())


def without_names(cuda):
    return [re.sub(r"\w+_\d+\b", "name", line) for line in cuda.splitlines() if not line.lstrip().startswith("//")]


def test_the_example_has_the_imported_models_cuda(exact):
    tokens, caches = torch.zeros(1, 128, dtype=torch.long), torch.zeros(LAYERS, 2, 1, 128, 2, 32)
    kernel = mpk.PersistentKernel(meta_tensors=[torch.tensor([0]), tokens], device="cpu")
    runpy.run_path(ROOT / "examples" / "qwen3_layers.py")["build"](kernel, exact, tokens, caches)
    _, imported = cached_ir.scheduled(cached_ir.fused(exact.config, 1, Target.named("h100"), [])[0], [])
    assert without_names(kernel.generate_task_graph()["cuda_code"]) == without_names(imported)


def test_layers_roll_under_any_names_and_names_stay_text(exact, tmp_path):
    run = qwen3(exact, names=["First */ #error {}", "b7", "9.0"].__getitem__)
    results = run.kernel.kn_graph.generate_task_graph(num_gpus=1, my_gpu_id=0)
    run.kernel.compile(output_dir=tmp_path / "out")
    assert (tmp_path / "out" / "kernel.cu").read_text() == results["cuda_code"]
    assert "embed_tokens" in results["cuda_code"] and "first_error_o_proj" in results["cuda_code"]
    assert "#error" not in results["cuda_code"]
    assert f"trips({LAYERS})" in str(program.parse(json.loads(results["json_file"])["mlir"]))
    assert f"trips({LAYERS})" in str(program.read(tmp_path / "out" / "kernel.mlir"))


def small(rows=1, **options):
    meta = [torch.tensor([2]), torch.zeros(rows, 8, dtype=torch.long)]
    return mpk.PersistentKernel(**{"meta_tensors": meta, "device": "cpu"} | options)


def test_a_layer_on_attached_tensors_fills_the_profiler_tensor_and_writes_a_trace(tmp_path):
    torch.manual_seed(0)
    x, weight, y = torch.randn(3, 64).bfloat16(), torch.randn(48, 64).bfloat16(), torch.randn(3, 48).bfloat16()
    expected, times = x.float() @ weight.float().T + y, torch.zeros(100, dtype=torch.uint64)
    kernel = small(device="emulator", num_workers=2, profiler_tensor=times)
    out = kernel.attach_input(y, "y")
    kernel.linear_with_residual_layer(kernel.attach_input(x, "x"), kernel.attach_input(weight, "projection"), out, out)
    kernel.compile(tmp_path)
    kernel()
    torch.testing.assert_close(y, expected.bfloat16())
    events = json.loads((tmp_path / "mpk_trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "projection" for event in events) == 2
    assert times.view(torch.int64).count_nonzero() == 2 * 3


def linear_kernel(weight, device):
    """A function that calls a compiled kernel, and gives ones @ weight.T."""
    kernel, x, y = mpk.PersistentKernel(1, 0, 2, 0, 0, META, device=device), torch.ones(1, 16), torch.zeros(1, 8)
    kernel.linear_with_residual_layer(*map(kernel.attach_input, (x, weight, y.clone(), y)))
    kernel.compile()
    return lambda: (kernel(), y)[1]


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("attach", [lambda w: w, lambda w: w.data, lambda w: w[:8]], ids=["itself", "alias", "view"])
def test_every_kernel_sees_a_weight_change(attach, device):
    weight = torch.ones(8, 16, dtype=torch.bfloat16, device="cuda" if device == "cuda" else "cpu")
    kernels = [linear_kernel(attach(weight), device) for _ in range(2)]
    for factor in (2, -3):
        weight.data.mul_(factor)
        for run in kernels:
            assert torch.equal(run(), torch.ones(1, 16) @ weight.float().cpu().T)


def test_a_weight_that_is_given_other_memory_is_followed():
    weight = torch.ones(8, 16, dtype=torch.bfloat16)
    address, run = weight.data_ptr(), linear_kernel(weight, "cpu")
    assert weight.data_ptr() != address
    weight.data = torch.full((8, 16), 2.0)
    assert torch.equal(run(), torch.ones(1, 16) @ weight.T)
    weight.data = weight[:1]
    with pytest.raises(mpk.Error, match=r"attached with shape \[8, 16\], but now has \[1, 16\]"):
        run()


def test_a_padded_head_is_followed(exact):
    run = qwen3(exact)
    first = ran(run).tokens.clone()
    run.head.neg_()
    run.step.fill_(PROMPT)
    run.kernel()
    assert not torch.equal(run.tokens, first)


def test_attention_takes_an_attached_input_with_no_norms_or_rope():
    torch.manual_seed(0)
    qkv, out, caches = torch.randn(1, 2, 4, 16).bfloat16(), torch.zeros(1, 64), torch.randn(2, 1, 8, 2, 16).bfloat16()
    kernel = small()
    handles = [kernel.attach_input(tensor) for tensor in (qkv.flatten(1), *caches)]
    kernel.attention_layer(*handles, None, None, None, None, kernel.attach_input(out))
    kernel.compile()
    kernel()
    assert torch.equal(caches[:, 0, 2], qkv[0, :, 2:].transpose(0, 1))
    keys, values = caches[:, 0, :3].transpose(1, 2).float()
    expected = (qkv[0, :, :2].float() @ keys.mT / 4).softmax(-1) @ values
    torch.testing.assert_close(out, expected.view(1, 64), atol=0.02, rtol=0)


def test_memory_that_an_attached_tensor_has_left_belongs_to_another():
    kernel, weight = small(), torch.ones(8, 8)
    first, successor = kernel.attach_input(weight), weight.detach()
    assert kernel.attach_input(successor) is first
    weight.data = torch.zeros(8, 8)  # as when another kernel is compiled, and the allocator hands the memory on
    assert kernel.attach_input(successor) is not first


def test_the_counts_of_an_a100_run_with_a_notice(capsys):
    small(num_workers=96, num_local_schedulers=48)
    assert "36 of 132 SMs are idle" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": 128, "num_local_schedulers": 48}, "need 140 SMs, but there are 132; num_workers=132"),
        ({"world_size": 9}, "world_size must be an integer from 1 to 8"),
        ({"num_remote_schedulers": -1}, "num_remote_schedulers"),
        ({"mpi_rank": 1}, "mpi_rank"),
        ({"mode": "offline", "page_size": 16}, "takes no mode, page_size"),
        ({"meta_tensors": {"step": 0}}, r"\[step, tokens\], but got dict"),
        ({"meta_tensors": [torch.zeros(1), torch.zeros(1, 4)]}, "int32 or int64"),
        ({"meta_tensors": [torch.tensor([0, 0]), torch.tensor([[0]])]}, "one for each request"),
        ({"eos_token_id": "end"}, "eos_token_id"),
        ({"profiler_tensor": torch.zeros(9)}, "profiler_tensor"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mpk.Error, match=message):
        small(**options)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda k, x, w: k.paged_attention_layer, "has no paged_attention_layer"),
        (lambda k, x, w: k.new_tensor((1, 0)), "positive integers"),
        (lambda k, x, w: k.new_tensor((2, 4), (1, 2)), r"None or \(4, 1\)"),
        (lambda k, x, w: k.new_tensor((1, 4), io_category="host"), "io_category"),
        (lambda k, x, w: k.attach_input([1.0], "w"), "torch tensor"),
        (lambda k, x, w: k.fuse_tensors([w, w], 0, 3), "do not split into 3"),
        (lambda k, x, w: k.fuse_tensors([w, k.new_tensor((8, 8), name="s")], 0, 1), "alike"),
        (lambda k, x, w: k.linear_with_residual_layer(x, torch.zeros(8, 8), x, x), "must come from attach_input"),
        (lambda k, x, w: k.linear_with_residual_layer(x, k.new_tensor((8, 8)), x, x), "is scratch"),
        (lambda k, x, w: k.linear_with_residual_layer(x, w, k.new_tensor((1, 8), name="r"), x), "'r' is read before"),
        (lambda k, x, w: k.linear_with_residual_layer(x, w, x, k.new_tensor((2, 8))), r"\[1, 8\], not \[2, 8\]"),
        (lambda k, x, w: k.linear_with_residual_layer(w, w, w, w), "cannot be a layer's output"),
        (lambda k, x, w: k.argmax_layer(x, x), "mpk.int64"),
        (lambda k, x, w: k.argmax_reduce_layer((x, k.attach_input(torch.tensor([1]))), x), "one argmax_partial"),
        (lambda k, x, w: k.rmsnorm_linear_layer(x, k.attach_input(torch.ones(8)), w, x, eps=10**400), "eps must be"),
        (lambda k, x, w: k.generate_task_graph(1.0), "num_gpus must be"),
        (lambda k, x, w: (k.linear_with_residual_layer(x, w, x, x), k.compile("a\0b")), "cannot make the output_dir"),
        (lambda k, x, w: k.compile(), "no effect"),
        (lambda k, x, w: k(), r"call compile\(\)"),
        (lambda k, x, w: (k.finalize(), k()), "finalized"),
        (lambda k, x, w: (k.linear_with_residual_layer(x, w, x, x), k.compile(), k.embed_layer(x, w, x)), "no more"),
    ],
)
def test_misuse_is_refused(misuse, message):
    kernel = small()
    with pytest.raises(mpk.Error, match=message):
        misuse(kernel, kernel.attach_input(torch.zeros(1, 8), "x"), kernel.attach_input(torch.zeros(8, 8), "w"))


def test_a_step_or_token_out_of_range_is_refused(exact):
    run = qwen3(exact)
    run.kernel.compile()
    run.tokens[0, PROMPT] = 203
    with pytest.raises(mpk.Error, match="the embedding has 203 rows"):
        run.kernel()
    for step in (-1, LENGTH):
        run.step.fill_(step)
        with pytest.raises(mpk.Error, match=f"step is {step}, but .* allow 0 to {LENGTH - 1}"):
            run.kernel()
