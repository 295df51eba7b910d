from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import mpk
from mpk.common.errors import KernelError
from mpk.dialects.target import Target
from support import (
    EXAMPLE,
    assert_correct,
    assert_example_result,
    deadlocked,
    engine_for,
    example_tensors,
    small_model,
)

pytestmark = pytest.mark.gpu
PROMPTS = [[5, 6, 7]]


@pytest.fixture
def model():
    return small_model()


def test_batch_of_two(model):
    assert_correct(engine_for(model, "cuda", rows=2), model, prompt_length=300)


def test_a_batch_with_a_long_context(model):
    assert_correct(engine_for(model, "cuda", rows=8), model, prompt_length=3000)


def test_the_largest_batch(model):
    assert_correct(engine_for(model, "cuda", rows=128), model, prompt_length=100)


@pytest.mark.parametrize("rows", [1, 8, 16, 40, 128])
@pytest.mark.parametrize("name", ["a100", "rtx4090"])
def test_an_older_cards_code_runs_from_its_ptx(name, rows):
    card, named = torch.cuda.get_device_properties(), Target.named(name)
    if named.arch > 10 * card.major + card.minor:
        pytest.skip(f"this GPU is older than the {name}")
    sms = min(named.sms, card.multi_processor_count)
    target = replace(named, sms=sms, shared_bytes=min(named.shared_bytes, card.shared_memory_per_block_optin))
    model = small_model(intermediate_size=2112)  # so that the down projection is split along K
    assert_correct(engine_for(model, "cuda", target=target, rows=rows), model, prompt_length=300)


def test_watchdog_names_the_wait_and_the_next_request_works(model):
    engine = engine_for(model, "cuda")
    expected = engine.generate(PROMPTS, [8])
    with deadlocked(engine), pytest.raises(KernelError, match=r"worker \d+ waited for the event @gather -> @\w+"):
        engine.generate(PROMPTS, [8])
    assert engine.generate(PROMPTS, [8]) == expected


def test_ctrl_c_ends_the_kernel_and_the_next_request_works(model):
    def interrupt(made):
        if made[0]:
            raise KeyboardInterrupt
        return True

    engine = engine_for(model, "cuda")
    expected = engine.generate(PROMPTS, [8])
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, [4000], listener=interrupt)
    assert engine.decoder.launcher.finished()
    assert engine.generate(PROMPTS, [8]) == expected


def test_load_runs_the_example():
    tensors, _ = example_tensors()
    y = mpk.load(EXAMPLE, tensors, "cuda")(tensors["x"].to("cuda"))
    assert y.device.type == "cuda"
    assert_example_result(y)


def test_threads_stream_and_close_frees_the_memory(tiny_folder):
    with mpk.LLM(tiny_folder, "cuda") as llm, ThreadPoolExecutor(2) as threads:
        streamed = list(threads.map(lambda prompt: "".join(llm.stream(prompt, 40)), ["Hello", "Goodbye"]))
        assert streamed == [made.text for made in llm.generate(["Hello", "Goodbye"], 40)]
        held = torch.cuda.memory_allocated()
    assert all(streamed)
    assert torch.cuda.memory_allocated() < held


def test_model_too_large_is_refused(model):
    with pytest.raises(mpk.Error, match=r"too large for the GPU.* 0\.5 GB are available"):
        mpk.LLM(model, "cuda", gpu_memory=0.5)
