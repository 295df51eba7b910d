"""A second start takes its IR and CUDA from the cache, unless something that went into them has changed."""

import pytest
from transformers.models.llama.modeling_llama import LlamaMLP

from mpk import stages
from mpk.passes.schedule import Schedule
from support import FEW_SMS, tiny_config


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))


def compiled(options=(), **changes):
    return stages.scheduled(stages.fused(tiny_config("llama", **changes), 1, FEW_SMS, options)[0], options)[1]


def test_a_second_start_runs_neither_the_importer_nor_a_pass(monkeypatch):
    first = compiled()
    monkeypatch.delattr(stages, "import_decode_step")
    monkeypatch.delattr(stages.pipeline, "run_passes")
    assert compiled(name_or_path="a-fine-tune") == first


def test_a_change_of_config_options_or_code_compiles_again(monkeypatch):
    sources = [compiled(), compiled(rms_norm_eps=0.5), compiled([Schedule(pages=3)])]
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x) * self.gate_proj(x).tanh()))
    assert len({*sources, compiled()}) == 4
