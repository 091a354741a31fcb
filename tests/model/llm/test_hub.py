"""Hugging Face ids, against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tilecast import InputError, load_model, memory
from tilecast.model.llm.checkpoints import hub as fetching
from tilecast.model.llm.checkpoints.load import _from_hub

FP8 = {"quantization": {"quant_algo": "FP8"}}


class Handler(BaseHTTPRequestHandler):
    """A file is its JSON, a status with the Hub's error code, "silent", or "stalls" after its headers."""

    def answer(self):
        self.server.asked.append(self.path)
        file = self.server.files.get(self.path.rpartition("/")[2], (404, "EntryNotFound"))
        if file == "silent" or (file == "stalls" and self.command == "GET"):
            self.server.done.wait()
            file = (404, "EntryNotFound")
        status, code = file if isinstance(file, tuple) else (200, "")
        body = json.dumps(file).encode()
        self.send_response(status)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(body).hexdigest(), "X-Error-Code": code}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.asked, server.done = {}, [], threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    _from_hub.cache_clear()
    before = set(threading.enumerate())
    yield server
    server.done.set()
    for thread in set(threading.enumerate()) - before:  # a download must not outlive these settings
        thread.join(0.3)
    server.shutdown()
    server.server_close()


def test_an_id_fetches_its_two_small_files_at_a_revision(hub, small):
    hub.files = {"config.json": small, "hf_quant_config.json": FP8}
    model = load_model("someone/small@v2")
    assert (model.name, model.weight_dtype) == ("someone/small@v2", "fp8")
    assert set(hub.asked) == {f"/someone/small/resolve/v2/{name}" for name in hub.files}


@pytest.mark.parametrize(("beside", "dtype"), [({}, None), ({"hf_quant_config.json": FP8}, "fp8")])
def test_the_cache_answers_when_the_hub_fails(hub, small, beside, dtype):
    hub.files = {"config.json": small} | beside
    load_model("someone/small")
    _from_hub.cache_clear()
    hub.files = dict.fromkeys(("config.json", "hf_quant_config.json"), (500, ""))
    assert load_model("someone/small").weight_dtype == dtype
    assert memory("someone/small", gpu="h100").warnings == ()


def test_a_quantisation_that_could_not_be_fetched_draws_a_warning(hub, small):
    hub.files = {"config.json": small, "hf_quant_config.json": (429, "")}
    [warning] = memory("someone/small", gpu="h100").warnings
    assert "hf_quant_config.json met Hugging Face's rate limit" in warning


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((403, "GatedRepo"), "gated.*HF_TOKEN"),
        ((401, "RepoNotFound"), "no public model"),
        ((404, "RevisionNotFound"), "no revision"),
        ((404, "EntryNotFound"), "has no config.json"),
        ((403, ""), r"forbidden \(HTTP 403\).*has access"),
        ((429, ""), r"rate limit \(HTTP 429\)"),
        ((500, ""), r"on Hugging Face's side \(HTTP 500\)"),
        ("silent", "timed out"),
        ("stalls", "timed out"),
    ],
)
def test_a_failure_names_its_cause(hub, monkeypatch, answer, message):
    hub.files = {"config.json": answer}
    if isinstance(answer, str):
        monkeypatch.setattr(fetching, "TIMEOUT_S", 0.2)
    with pytest.raises(InputError, match=message) as refusal:
        load_model("someone/Llama-3.1-8B")
    assert "preset llama-3.1-8b" in str(refusal.value)


def test_offline_nothing_is_asked(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        load_model("someone/small")
    assert hub.asked == []
