import pytest
import torch
from random_graphs import RandomGraph, assert_agrees, in_type

import mpk
from mpk.dialects import program
from mpk.runtime.interpret.task_interpreter import TaskInterpreter
from mpk.runtime.state.storage import State
from support import FEW_SMS

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def case(seed, device="cpu", steps=8):
    graph, dtype = RandomGraph(seed, steps), DTYPES[seed % 3]
    return graph.to(device, dtype).requires_grad_(False), [x.to(device) for x in in_type(graph.inputs, dtype)]


@pytest.mark.parametrize("seed", range(45))
def test_on_the_cpu(seed):
    graph, inputs = case(seed)
    assert_agrees(graph, inputs, mpk.compile(graph, inputs, "cpu")(*inputs))


@pytest.mark.parametrize("seed", range(100, 130))
def test_task_by_task_from_text_in_a_random_order(seed):
    graph, inputs = case(seed)
    ir = mpk.import_module(graph, inputs, weights=(weights := {}))
    FEW_SMS.attach(ir)
    mpk.run_pipeline(ir)
    run = TaskInterpreter(program.entry_of(program.parse(str(ir))), State(weights, torch.device("cpu"), 1, 1), seed)
    assert_agrees(graph, inputs, run(*inputs))


@pytest.mark.parametrize("seed", range(200, 206))
def test_in_the_emulator(seed):
    graph, inputs = case(seed, steps=12)
    ir = mpk.import_module(graph, inputs, weights=(weights := {}))
    FEW_SMS.attach(ir)
    assert_agrees(graph, inputs, mpk.load(ir, weights, "emulator")(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(300, 324))
def test_on_the_gpu(seed):
    graph, inputs = case(seed, "cuda", steps=12)
    fast = mpk.compile(graph, inputs)
    first = fast(*inputs)
    assert_agrees(graph, inputs, first)
    assert all(map(torch.equal, first, fast(*inputs)))


def test_a_view_that_is_used_both_directly_and_through_another_view():
    graph = RandomGraph(23, 8).to(torch.float16).requires_grad_(False)
    inputs = in_type(graph.inputs, torch.float16)
    assert_agrees(graph, inputs, mpk.compile(graph, inputs, "emulator")(*inputs))
