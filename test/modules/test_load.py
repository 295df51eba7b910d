import pytest
import torch
from safetensors.torch import save_file

import mpk
from mpk.dialects import program
from mpk.passes import pipeline
from support import (
    EXAMPLE,
    FEW_SMS,
    assert_example_result,
    assert_follows,
    example_tensors,
    import_decode_step,
    random_model,
    tiny_config,
)

LOOK_UP = """
func.func @look_up(%ids: tensor<?xi32>) -> tensor<?x16xf32> attributes {mpk.rows = 2} {
  %table = mpk.weight ["table"] : tensor<ROWSx16xf32>
  %rows = mpk.gather %table, %ids : tensor<?x16xf32>
  func.return %rows : tensor<?x16xf32>
}
"""
TABLE = torch.arange(80.0).view(5, 16)
EXECUTORS = [("tensor", "cpu"), ("task", "cpu"), ("sched", "cpu"), ("tensor", "emulator"), ("sched", "emulator")]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def at_stage(module, stage):
    module = module.clone()
    FEW_SMS.attach(module)
    return pipeline.run_passes(module, pipeline.passes_up_to(stage))


@pytest.fixture(scope="module")
def decode_step():
    model = random_model(tiny_config("qwen3"))
    module, tables = import_decode_step(model.config, rows=2)
    return model, module, model.state_dict() | tables.compute(32)


def test_loads_files(tmp_path):
    tensors, _ = example_tensors()
    save_file(tensors, tmp_path / "weights.safetensors")
    assert_example_result(mpk.load(str(EXAMPLE), tmp_path / "weights.safetensors", "cpu")(tensors["x"]))


@pytest.mark.parametrize(("stage", "device"), EXECUTORS)
def test_runs_any_level_and_leaves_the_module_alone(stage, device):
    tensors, _ = example_tensors()
    module = at_stage(program.read(EXAMPLE), stage)
    before = str(module)
    run = mpk.load(module, tensors, device)
    y = run(tensors["x"].T.contiguous().T)
    run(torch.ones_like(tensors["x"]))
    assert_example_result(y)
    assert str(module) == before


@pytest.mark.parametrize("rows", ["5", "?"])
@pytest.mark.parametrize(("stage", "device"), EXECUTORS)
def test_indices_must_be_in_the_table(stage, device, rows):
    run = mpk.load(at_stage(program.parse(LOOK_UP.replace("ROWS", rows)), stage), {"table": TABLE}, device)
    assert torch.equal(run(ints(4, 0)), TABLE[[4, 0]])
    for index in (5, -1):
        with pytest.raises(mpk.Error, match=f"'ids' holds {index}, but must be from 0 to 4"):
            run(ints(0, index))


def test_only_tensor_ir_on_the_cpu_takes_any_number_of_rows():
    module = program.parse(LOOK_UP.replace("ROWS", "5"))
    assert torch.equal(mpk.load(module, {"table": TABLE}, "cpu")(ints(1, 2, 3)), TABLE[1:4])
    with pytest.raises(mpk.Error, match=r"shape \[2\], not \[3\]; the function's mpk.rows"):
        mpk.load(at_stage(module, "tensor"), {"table": TABLE}, "emulator")(ints(1, 2, 3))


def test_indices_that_cannot_be_checked_are_refused():
    source = LOOK_UP.replace("ROWS", "5").replace("%ids: tensor<?xi32>", "%x: tensor<?x16xf32>")
    module = program.parse(source.replace("%rows =", "%ids = mpk.argmax %x : tensor<?xi32>\n%rows ="))
    with pytest.raises(mpk.Error, match="must be arguments"):
        mpk.load(module, {"table": TABLE}, "emulator")


@pytest.mark.parametrize(("stage", "device"), [("tensor", "cpu"), ("task", "cpu"), ("tensor", "emulator")])
def test_a_decode_step_keeps_its_cache_and_checks_its_place_in_it(decode_step, stage, device):
    model, module, weights = decode_step
    step = mpk.load(at_stage(module, stage), weights, device, max_context=16)
    sequences = [[5, 6, 7], [9, 8, 7]]
    logits = [step(ints(*tokens), ints(n, n), ints(1, 0))[0] for n, tokens in enumerate(zip(*sequences, strict=True))]
    assert_follows(model, sequences, torch.stack(logits, dim=1))
    with pytest.raises(mpk.Error, match="'positions' holds 16, but must be from 0 to 15"):
        step(ints(1, 1), ints(0, 16), ints(0, 1))
    with pytest.raises(mpk.Error, match="'slots' holds 2, but must be from 0 to 1"):
        step(ints(1, 1), ints(0, 0), ints(0, 2))
    if (stage, device) != ("tensor", "cpu"):
        with pytest.raises(mpk.Error, match="a slot of its own"):
            step(ints(1, 1), ints(0, 1), ints(0, 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], r"takes the arguments \(x\), but got 0"),
        ([[1.0]], "'x' must be a torch tensor"),
        ([torch.zeros(2, 256)], "'x' must be torch.bfloat16, not torch.float32"),
        ([torch.zeros(256, 2).bfloat16()], r"'x' must have shape \[2, 256\], not \[256, 2\]"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(mpk.Error, match=message):
        mpk.load(EXAMPLE, example_tensors()[0], "cpu")(*arguments)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "needs a weight named"),
        (example_tensors()[0] | {"gain": [1.0]}, "'gain' must be a torch tensor"),
        (example_tensors()[0] | {"gain": torch.ones(255)}, r"'gain' has shape \[255\]"),
        ("absent.safetensors", "there is no file absent.safetensors"),
        (EXAMPLE, "as safetensors"),
        ([], "a mapping"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(mpk.Error, match=message):
        mpk.load(EXAMPLE, weights, "cpu")
