"""A second start takes its IR and CUDA from the cache, unless something that went into them has changed."""

import functools

import pytest
from transformers.models.llama import modeling_llama

from mpk.engine.building import cached_ir
from mpk.passes.schedule.assign import Schedule
from support import FEW_SMS, tiny_config


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))


def compiled(options=(), **changes):
    return cached_ir.scheduled(cached_ir.fused(tiny_config("llama", **changes), 1, FEW_SMS, options)[0], options)[1]


def test_a_second_start_runs_neither_the_importer_nor_a_pass(monkeypatch):
    first = compiled()
    monkeypatch.delattr(cached_ir, "import_trace")
    monkeypatch.delattr(cached_ir.pipeline, "run_passes")
    assert compiled(name_or_path="a-fine-tune") == first


def test_a_change_of_config_or_options_compiles_again():
    assert len({compiled(), compiled(rms_norm_eps=0.5), compiled([Schedule(pages=3)])}) == 3


@pytest.mark.parametrize("owner", [modeling_llama.LlamaMLP, modeling_llama], ids=["method", "function"])
def test_patched_code_neither_takes_nor_leaves_an_entry(owner, monkeypatch):
    name = "rotate_half" if owner is modeling_llama else "forward"
    original = getattr(owner, name)

    def compiled_with(factor):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, functools.wraps(original)(lambda *given: original(*given) * factor))
            return str(cached_ir.fused(tiny_config("llama"), 1, FEW_SMS, [])[0])

    assert "0.375" in compiled_with(0.375)
    assert "0.375" not in compiled()
    assert "0.625" in compiled_with(0.625)
