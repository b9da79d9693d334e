"""A checkpoint by its id, with the real client and a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from support import normal

pytest.importorskip("huggingface_hub")
save = pytest.importorskip("safetensors.numpy").save

NAME, COMMIT = "someone/tiny-moe", "c0" * 20


def model_files(indexed=True):
    """Layer 0 lies in the shards 0 and 1, and layer 1 in the shards 1 and 2."""
    shards = [{} for _ in range(4)]
    shards[3]["lm_head.weight"] = normal(4, 32)
    for layer in range(2):
        block = f"model.layers.{layer}.mlp."
        shards[layer][block + "gate.weight"] = normal(2, 32)
        for expert in range(2):
            for part in ("gate", "up", "down"):
                name = f"{block}experts.{expert}.{part}_proj.weight"
                shards[layer + expert][name] = normal(32, 32, seed=layer)
    files = {f"part-{i}.safetensors": save(tensors) for i, tensors in enumerate(shards)}
    places = {name: f"part-{i}.safetensors" for i, tensors in enumerate(shards) for name in tensors}
    if indexed:
        files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    config = {"model_type": "qwen3_moe", "num_experts_per_tok": 1}
    return files | {"config.json": json.dumps(config).encode(), "README.md": b"tiny"}


class Hub(BaseHTTPRequestHandler):
    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        name = path.rpartition("/")[2]
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": tags[name]}
                for name, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{NAME}"):
            about = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            self.answer(200, json.dumps(about).encode())
        elif path.startswith(f"/{NAME}/resolve/{COMMIT}/") and name in files:
            self.server.sent += [name] * (self.command == "GET" and name[-12:] == ".safetensors")
            self.answer(200, files[name], ETag=tags[name], X_Repo_Commit=COMMIT)
        else:
            self.answer(404, b"", X_Error_Code="RepoNotFound")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.sent = model_files(), []
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def run(code, name=NAME, **variables):
        """In a process of its own, since the client reads its variables once."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        kept |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        kept |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        server.sent.clear()
        program = f"import moebit; checkpoint = moebit.Checkpoint({name!r}); print({code})"
        done = subprocess.run(
            [sys.executable, "-c", program], env=kept | variables, capture_output=True, text=True
        )
        return done.stdout.strip() or done.stderr, sorted(int(name[5]) for name in server.sent)

    server.run = run
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_shards_of_the_layer_are_fetched(hub):
    read = "checkpoint.read(1).tensors['w13'].shape"
    assert hub.run("checkpoint.layers()") == ("[0, 1]", [])
    assert hub.run(read) == ("(2, 64, 32)", [1, 2])
    assert hub.run(read, HF_HUB_OFFLINE="1") == ("(2, 64, 32)", [])
    assert hub.run("checkpoint.lint(0)") == ("[]", [0])
    assert hub.run("checkpoint.lint()") == ("[]", [3])


def test_without_an_index_every_shard_is_needed(hub):
    hub.files = model_files(indexed=False)
    assert hub.run("checkpoint.layers()") == ("[0, 1]", [0, 1, 2, 3])


def test_what_the_hub_lacks_is_named(hub):
    del hub.files["part-2.safetensors"]
    assert (
        "FileError: someone/tiny-moe: the index names the shard 'part-2"
        in hub.run("checkpoint.read(1)")[0]
    )
    assert "FileError: no/model is no folder" in hub.run("0", "no/model")[0]
