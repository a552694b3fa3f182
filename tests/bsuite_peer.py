"""The `bsuite` package, which the tests run beside our own environments and scores."""

import gzip
import importlib
import struct
import warnings

import matplotlib
import numpy as np
import pytest


def module(name):
    """One of the package's. The test skips without it."""
    with warnings.catch_warnings(action="ignore"), matplotlib.rc_context():  # It sets a style.
        pytest.importorskip("bsuite")
        return importlib.import_module(f"bsuite.{name}")


def write_idx(path, array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    content = header + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_mnist(folder):
    """Files like MNIST's, which the package finds too. A digit's first row is noise."""
    rng = np.random.default_rng(0)
    for prefix, count in (("train", 60_000), ("t10k", 1)):
        labels = rng.integers(0, 10, count)
        images = np.zeros((count, 28, 28), np.uint8)
        images[:, 0] = rng.integers(0, 256, (count, 28))
        images[np.arange(count), 1 + labels] = 127
        write_idx(folder / f"{prefix}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte.gz", labels)
    return folder


def load(bsuite_id, mnist, monkeypatch):
    """The package's environment. It reads its digits from the folder `mnist`."""
    datasets = module("utils.datasets")
    monkeypatch.setattr(datasets.load_mnist, "__defaults__", (str(mnist),))
    monkeypatch.setattr(datasets, "urlretrieve", lambda *_: pytest.fail("it downloads"))
    name = bsuite_id.partition("/")[0]
    return module("bsuite").load(name, module("sweep").SETTINGS[bsuite_id])


def measure(info, episodes, total_return):
    """The sum of our scores, from what the package logs of so many episodes."""
    if "total_bad_episodes" in info:
        return episodes - info["total_bad_episodes"]
    if "total_regret" in info:
        return episodes - info["total_regret"]
    return info.get("raw_return", total_return)
