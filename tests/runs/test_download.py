"""`disco103` is downloaded once, checked and cached. The server is the test's own."""

import hashlib
import http.server
import io
import threading

import jax
import numpy as np
import pytest
from builders import assert_identical

import disco
from disco import InputError, load_rule, make_rule
from disco._src.rules import defaults
from disco._src.runs import published
from disco._src.storage import download


@pytest.fixture(scope="module")
def weights():
    """Random parameters of Disco103's shapes, and their file in the published layout."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(make_rule("disco").init_params, jax.random.key(0))
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)
    arrays = {
        f"{theirs}/{part}": array[None] if "conv" in theirs and part == "w" else array
        for theirs, ours in published.LAYERS.items()
        for part, array in params[ours].items()
    }
    np.savez(file := io.BytesIO(), **arrays)
    return params, file.getvalue()


@pytest.fixture
def server(weights, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(weights[1])))
            self.end_headers()
            self.wfile.write(server.content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.content = 0, 200, weights[1]
        monkeypatch.setenv("DISCO103_URL", f"http://127.0.0.1:{server.server_port}/weights.npz")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(published, "SHA256", hashlib.sha256(weights[1]).hexdigest())
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_the_weights_are_downloaded_once(server, weights):
    for _ in range(2):
        stored = load_rule("disco103")
        assert_identical(stored.params, weights[0])
    assert server.requests == 1
    assert stored.agent == disco.AgentSettings.from_dict(defaults.DISCO103.agent)
    assert (stored.has_seen("atari/pong"), stored.has_seen("atari/zaxxon")) == ("training",) * 2


def test_a_damaged_cache_is_fetched_again(server, weights):
    published.fetch().write_bytes(b"damaged")
    assert published.fetch().read_bytes() == weights[1]
    assert server.requests == 2


@pytest.mark.parametrize(
    ("status", "change", "message"),
    [
        (200, lambda content: content[::-1], "has the checksum [0-9a-f]{64}, and should have"),
        (200, lambda content: content[:100], "has the checksum"),
        (404, lambda content: b"", "cannot download .*404.*give its path"),
    ],
    ids=["other bytes", "cut short", "not found"],
)
def test_a_failed_download_is_explained_and_never_cached(server, status, change, message):
    server.status, server.content = status, change(server.content)
    with pytest.raises(InputError, match=message):
        load_rule("disco103")
    assert not list(download.cache_dir().glob("*"))


def test_a_download_past_the_limit_is_refused(server, monkeypatch):
    monkeypatch.setattr(download, "_MAX_BYTES", 2**20)
    server.content = server.content[: 2**20 + 1]
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        load_rule("disco103")
