"""`load_layer` with a hub name, against a stand-in for the hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

import attnkit
import models

COMMIT = "0123456789" * 4


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, owner, model, _, revision, name = self.path.split("/", 5)
        folder = self.server.folders.get(f"{owner}/{model}")
        known = folder is not None and revision in ("main", "v1", COMMIT)
        found = known and (folder / name).exists()
        content = (folder / name).read_bytes() if found else b""
        self.send_response(200 if found else 404)
        if not found:
            absent = "Entry" if known else "Repo" if folder is None else "Revision"
            self.send_header("X-Error-Code", f"{absent}NotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return name, content

    def do_GET(self):
        name, content = self.do_HEAD()
        self.server.sent.append(name)
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    models.seeded(models.qwen3_5_text).save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def hub(sharded, gdn, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folders, server.sent = {"lab/sharded": sharded, "lab/single": gdn.folder}, []
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def output_of(path, **options):
    layer = attnkit.load_layer(path, 1, device="cpu", **options)
    return layer(torch.ones(3, layer.hidden_size), layer.new_cache(tokens=3))


def test_only_the_layers_shards_are_fetched(hub, sharded, monkeypatch):
    assert torch.equal(output_of("lab/sharded"), output_of(sharded))
    files = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in files.items() if ".layers.1.linear_attn." in name}
    assert 1 < len(needed) < len(set(files.values())) / 2
    assert hub.sent == ["config.json", "model.safetensors.index.json", *sorted(needed)]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(output_of("lab/sharded"), output_of(sharded))
    with pytest.raises(FileNotFoundError, match=r"did not give its model-\d+"):
        attnkit.load_layer("lab/sharded", 2)


def test_a_single_file_at_a_revision(hub, gdn):
    assert torch.equal(output_of("lab/single", revision="v1"), output_of(gdn.folder))


def test_an_unsupported_layer_fetches_no_weights(hub):
    with pytest.raises(ValueError, match="full_attention"):
        attnkit.load_layer("lab/single", 3)
    assert hub.sent == ["config.json"]


@pytest.mark.parametrize(("name", "revision"), [("lab/absent", None), ("lab/single", "v2")])
def test_what_the_hub_lacks(hub, name, revision):
    with pytest.raises(FileNotFoundError, match=f"'{name}' is not a local folder, and the hub"):
        attnkit.load_layer(name, 1, revision=revision)


def test_a_local_folder_wins(hub, gdn, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/sharded").symlink_to(gdn.folder)
    monkeypatch.chdir(tmp_path)
    assert torch.equal(output_of("lab/sharded"), output_of(gdn.folder))
    with pytest.raises(ValueError, match="revision is for a hub name"):
        output_of("lab/sharded", revision="main")
    assert hub.sent == []
