"""Models on the Hub, which a server on loopback stands in for."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants
from model_files import save_program
from transformers import AutoModelForCausalLM, AutoTokenizer

import mpk
from mpk.cli.main import main
from support import assert_follows, random_model

NAME = "someone/tiny"
TOKENS = [5, 6, 7]


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.split("/")[1:]
        is_api = parts[0] == "api"
        kind, revision, *file = [*parts[4 if is_api else 2 :], "", ""]
        commits = {name: sha(name.encode()) for name in self.server.branches}
        branch = next((name for name in commits if (revision or "main") in (name, commits[name])), None)
        if branch is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        folder, headers = self.server.branches[branch], {"X-Repo-Commit": commits[branch]}
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        if kind == "tree":
            listed = [{"type": "file", "path": n, "size": len(data), "oid": sha(data)} for n, data in files.items()]
            return self.answer(200, {}, json.dumps([] if file[0] else listed).encode())
        if is_api:
            facts = {"id": NAME, "sha": commits[branch], "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, {}, json.dumps(facts).encode())
        if self.server.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if file[0] not in files:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        self.answer(200, headers | {"ETag": sha(files[file[0]])}, files[file[0]])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    """Its main branch is sharded. The other has its own weights and template."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_folder), AutoTokenizer.from_pretrained(tiny_folder)
    model.save_pretrained(tmp_path / "main", max_shard_size="100KB")
    tokenizer.save_pretrained(tmp_path / "main")
    random_model(model.config, seed=1).save_pretrained(shutil.copytree(tiny_folder, tmp_path / "v2"))
    (tmp_path / "v2" / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.branches, server.gated = {name: tmp_path / name for name in ("main", "v2")}, False
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_gated_says_how_to_get_access(hub):
    hub.gated = True
    with pytest.raises(mpk.Error, match=r"is gated; ask for access .*hf auth login"):
        mpk.LLM(NAME, "cpu")


def test_gated_loads_from_the_cache(hub):
    AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    hub.gated = True
    llm = mpk.LLM(NAME, "cpu")
    assert_follows(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), [TOKENS], llm.logits(TOKENS)[None])
    assert llm.generate(["Hi"], 1)[0].text is not None


def test_revision(hub, tmp_path, capsys):
    model = AutoModelForCausalLM.from_pretrained(NAME, revision="v2")
    assert save_program(tmp_path / "program", NAME, "--revision=v2", "--max-batch=1") == 0
    for given, revision in [(NAME, "v2"), (model, "v2"), (tmp_path / "program", None)]:
        llm = mpk.LLM(given, "cpu", revision=revision)
        assert_follows(model, [TOKENS], llm.logits(TOKENS)[None])
        assert llm.chat([{"role": "user", "content": "Hi"}], max_new_tokens=9) == llm.generate(["Hi?"], 9)[0]
    assert main(["generate", "--model", NAME, "--revision=v2", "--device=cpu", "--max-new-tokens=9", "Hi"]) == 0
    assert capsys.readouterr().out == llm.generate(["Hi?"], 9)[0].text + "\n"
    with pytest.raises(mpk.Error, match="v3 is not a valid git identifier"):
        mpk.LLM(NAME, "cpu", revision="v3")
    with pytest.raises(mpk.Error, match="a revision names a branch"):
        mpk.LLM(tmp_path / "main", "cpu", revision="v2")
