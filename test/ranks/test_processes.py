"""One rank in each process: under torchrun, and started by hand where a test needs to see each one end."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.request

import pytest
import torch
from ranks.by_hand import run_rank
from ranks.starting import child_environment, torchrun
from safetensors.torch import load_file, save_file

import mpk
from support import ROOT

PATIENCE = 120
"""Seconds. Only a hang takes this long."""


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), ("cpu", 4), pytest.param("cuda", 0, marks=pytest.mark.gpu)])
def test_torchrun_gives_the_one_rank_logits_and_text(tiny_folder, device, ranks):
    """With GPUs it takes all that it can, and so on one GPU it is the peer memory of one rank."""
    ranks = ranks or max(count for count in (1, 2, 4, 8) if count <= torch.cuda.device_count())
    command = ["generate", "--model", tiny_folder, "--raw", "--max-new-tokens=3", "Hello"]
    result = subprocess.run(
        [*torchrun(ranks), ROOT / "test" / "ranks" / "each_rank.py", device, *command],
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=5 * PATIENCE,
    )
    assert result.returncode == 0, result.stderr
    said = re.sub(r"(?m)^(\[Gloo\]|NCCL).*\n", "", result.stdout)  # some releases of torch greet there
    assert said == mpk.LLM(tiny_folder, "cpu").generate(["Hello"], 3)[0].text + "\n"


@pytest.fixture
def start(tmp_path):
    """Starts a rank for each command. Gives the processes, and a function that reads what each has said."""
    context, processes, logs = multiprocessing.get_context("forkserver"), [], []
    context.set_forkserver_preload(["mpk.cli.generate", "transformers.models.qwen3.modeling_qwen3"])

    def start(*commands):
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        shared |= {"WORLD_SIZE": str(len(commands)), "TORCHELASTIC_RUN_ID": "test"}
        for rank, command in enumerate(commands):
            logs.append(tmp_path / f"rank{rank}.log")
            logs[-1].touch()
            arguments = shared | {"RANK": str(rank)}, logs[-1], [*map(str, command), "--device=cpu"]
            processes.append(context.Process(target=run_rank, args=arguments))
            processes[-1].start()
        return processes, lambda rank: logs[rank].read_text()

    yield start
    for process in processes:
        process.kill()
        process.join()


def ended(*processes):
    for process in processes:
        process.join(PATIENCE)
    return [process.exitcode for process in processes]


@pytest.mark.parametrize("what", ["models", "weights"])
def test_ranks_with_different_models_all_end_and_say_so(tiny_folder, tmp_path, start, what):
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    if what == "models":
        config = json.loads((other / "config.json").read_text())
        (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    else:
        weights = load_file(tiny_folder / "model.safetensors")
        name = "model.layers.1.self_attn.v_proj.weight"
        save_file(weights | {name: 2 * weights[name]}, other / "model.safetensors")
    processes, said = start(*(["generate", "--model", folder, "Hello"] for folder in (tiny_folder, other)))
    assert ended(*processes) == [1, 1]
    for rank in range(2):
        assert f"ranks 0 and 1 have different {what}" in said(rank) and "Traceback" not in said(rank)


def test_a_rank_that_cannot_start_tells_the_others_why(tiny_folder, start):
    processes, said = start(*(["generate", "--model", folder, "Hello"] for folder in (tiny_folder, "./missing")))
    assert ended(*processes) == [1, 1]
    assert "mpk: error: rank 1 has failed: there is no folder ./missing" in said(0)


def test_rank_0_says_that_a_rank_has_died_though_torchrun_terminates_it_at_once(tiny_folder, tmp_path, start):
    (tmp_path / "prompts.txt").write_text("Hello\n" * 1000)
    (leader, follower), said = start(*[["generate", "--model", tiny_folder, "--prompts", tmp_path / "prompts.txt"]] * 2)
    deadline = time.monotonic() + PATIENCE
    while "KV cache" not in said(0):
        assert leader.is_alive() and time.monotonic() < deadline, said(0)
        time.sleep(0.1)
    follower.kill()
    leader.terminate()
    assert ended(leader) == [1] and "another rank has ended or does not answer" in said(0)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP], ids=lambda ending: ending.name)
def test_rank_0_serves_until_it_is_told_to_end_or_a_rank_is_gone(tiny_folder, start, ending):
    (leader, follower), said = start(*[["serve", "--model", tiny_folder, "--port=0", "--served-model-name=m"]] * 2)
    deadline = time.monotonic() + PATIENCE
    while not (address := re.search(r"http://127\S+", said(0))):
        assert leader.is_alive() and time.monotonic() < deadline, said(0)
        time.sleep(0.1)
    body = json.dumps({"model": "m", "prompt": "Hello", "max_tokens": 3, "temperature": 0}).encode()
    request = urllib.request.Request(f"{address[0]}/completions", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as answer:
        assert json.load(answer)["choices"][0]["text"] == mpk.LLM(tiny_folder, "cpu").generate(["Hello"], 3)[0].text

    os.kill(follower.pid, ending)
    if ending == signal.SIGTERM:  # torchrun passes it on to all
        leader.terminate()
        assert ended(leader, follower) == [0, 0], said(0) + said(1)
    else:
        assert ended(leader) == [1]
        assert "mpk: error: another rank has ended or does not answer" in said(0)
