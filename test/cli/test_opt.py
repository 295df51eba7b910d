"""mpk-opt as a command, and the reading of .mlir files."""

import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from xdsl.passes import ModulePass

from mpk.cli import opt
from mpk.common.errors import Error
from mpk.dialects import program
from mpk.interop.universe import UNIVERSE
from mpk.passes import pipeline
from mpk.passes.schedule.plan_buffers import PlanBuffers
from mpk.search.superoptimizer.candidates import Superoptimize

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "test" / "programs" / "gated_mlp.mlir"
TEXT = EXAMPLE.read_bytes()


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, **options)


@pytest.fixture
def run(capsys, tmp_path):
    def run(content, *arguments):
        path = tmp_path / "input.txt"
        path.write_bytes(content)
        return opt.main([str(path), *arguments]), *capsys.readouterr()

    return run


def test_the_universe_names_every_dialect_and_pass():
    paths = [path.relative_to(ROOT).with_suffix("") for path in (ROOT / "passes").rglob("[!_]*.py")]
    modules = [import_module(".".join(["mpk", *path.parts])) for path in paths]
    classes = [kind for module in modules for _, kind in inspect.getmembers(module, inspect.isclass)]
    passes = {kind.name: kind for kind in classes if issubclass(kind, ModulePass) and not inspect.isabstract(kind)}
    assert {name: get() for name, get in UNIVERSE.all_passes.items()} == passes | {Superoptimize.name: Superoptimize}
    assert {name: get() for name, get in UNIVERSE.all_dialects.items()} == {d.name: d for d in program.DIALECTS}


def test_the_universe_loads_nothing_until_it_is_used():
    result = python("import sys, mpk.interop.universe; print(*sys.modules)", text=True, check=True)
    assert not {"mpk.dialects", "mpk.passes", "numpy", "torch"} & set(result.stdout.split())


def test_standard_input_becomes_cuda_without_torch():
    code = "import sys, mpk.cli.opt; status = mpk.cli.opt.main(); sys.exit(status or 'torch' in sys.modules)"
    result = python(code, "-p", "mpk-pipeline", "-t", "cuda", input=b"\xef\xbb\xbf" + TEXT)
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"__global__" in result.stdout


def test_it_works_where_xdsl_finds_the_entry_point_too(run, monkeypatch, tmp_path):
    expected = run(TEXT, "-p", "mpk-pipeline")
    (info := tmp_path / "mpk_compiler-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mpk-compiler\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[xdsl.universe]\nmpk = mpk.interop.universe:UNIVERSE\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "mpk-pipeline" in UNIVERSE.get_multiverse().all_passes
    assert run(TEXT, "-p", "mpk-pipeline") == expected


@pytest.mark.parametrize(
    "content", [b"\xef\xbb\xbf" + TEXT, TEXT.replace(b"\n", b"\r\n"), TEXT.rstrip()], ids=["bom", "crlf", "no-newline"]
)
def test_other_editors_files_give_the_same_result(run, content, tmp_path):
    assert run(content) == (0, f"{program.read(EXAMPLE)!s}\n\n", "")
    assert program.read(tmp_path / "input.txt").is_structurally_equivalent(program.read(EXAMPLE))


def negations(op, kind):
    return "".join(f"%x{n + 1} = {op} neg %x{n} : {kind}\n" for n in range(1100))


LONG_CHAIN = f"""func.func @f(%x0: tensor<1x4xf32>) -> tensor<1x4xf32> {{
{negations("mpk.map", "tensor<1x4xf32>")}func.return %x1100 : tensor<1x4xf32> }}""".encode()
LONG_TASK = f"""func.func @f() {{ mpk_task.grid @g shape([1]) {{ %x0 = mpk_tile.constant 1.0 : vector<1x4xf32>
{negations("mpk_tile.map", "vector<1x4xf32>")}%sum = mpk_tile.sum %x1100 : vector<1x4xf32> }} func.return }}""".encode()
BAD_INPUTS = {
    "empty": (b"", [], "is empty"),
    "cut short": (TEXT[:300], [], "input.txt:5:"),
    "binary": (b"ML\xefR\xff\x00", [], "is not UTF-8 text"),
    "too long": (b" " * (program.MAX_CHARACTERS + 1), [], "longer than the limit"),
    "deep regions": (b"builtin.module {" * 65 + b"}" * 65, [], "the limit is 64 levels"),
    "deep expression": (b"#a = affine_map<(d0) -> (" + b"-" * 5000 + b"d0)>", [], "nests too deeply"),
    "invalid": (TEXT.replace(b"sigmoid %gate", b"cube %gate"), [], "unknown function 'cube'"),
    "unknown pass": (TEXT, ["-p", "mpk-magic"], "mpk-magic"),
    "unknown option": (TEXT, ["-p", "mpk-tile{size=3}"], '"size"'),
    "bad value": (TEXT, ["-p", "mpk-tile{workers=many}"], "many"),
    "bad pipeline": (TEXT, ["-p", "mpk-tile{"], "cannot parse the passes"),
    "target option": (TEXT, ["-t", "cuda{fast=true}"], '"fast"'),
    "error in a pass": (TEXT, ["-p", "mpk-tile{workers=0}"], "must be positive"),
    "long chain": (LONG_CHAIN, ["-p", "mpk-pipeline"], "a chain of hundreds of ops"),
    "long task": (LONG_TASK, ["-p", "mpk-pipeline", "-t", "cuda"], "a chain of hundreds of ops"),
    "unscheduled": (TEXT, ["-t", "cuda"], "run mpk-pipeline"),
    "unwritable": (TEXT, ["-o", str(EXAMPLE / "out")], "cannot write"),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_gets_one_message(run, case):
    content, arguments, message = BAD_INPUTS[case]
    status, output, errors = run(content, *arguments)
    assert (status, output) == (1, "")
    assert errors.startswith("mpk-opt: error: ") and message in errors and len(errors.splitlines()) <= 5


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in (tmp_path / "missing.mlir", tmp_path):
        with pytest.raises(Error, match=f"cannot read .*{path.name}"):
            program.read(path)


def test_brackets_in_comments_and_names_do_not_count_as_nesting(run):
    assert run(b"// " + b"{" * 99 + b"\n" + TEXT.replace(b"up_proj", b"(" * 99))[0] == 0


def test_a_failure_leaves_the_output_file_as_it_was(run, tmp_path):
    (output := tmp_path / "output").write_text("old")
    assert run(TEXT, "-t", "cuda", "-o", str(output))[0] == 1
    assert output.read_text() == "old"


def test_a_split_file_keeps_its_line_numbers(run):
    status, _, errors = run(TEXT + b"// -----\nnonsense", "--split-input-file", "--verify-diagnostics")
    assert status == 1 and f"input.txt:{len(TEXT.splitlines()) + 2}:" in errors


def test_a_buffer_past_the_limit_is_refused_before_it_is_analysed(monkeypatch):
    huge = (ROOT / "examples" / "rmsnorm_linear.mlir").read_text().replace("384", "2000000000")
    monkeypatch.setattr(PlanBuffers, "run", lambda *_: pytest.fail("the analysis began"))
    with pytest.raises(Error, match="has 4000000000 elements; the limit is"):
        pipeline.run_passes(program.parse(huge), pipeline.passes_up_to("sched"))
