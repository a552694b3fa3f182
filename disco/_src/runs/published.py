"""Disco103, the weights published with the paper: where they are, and how they are named."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from disco._src.rules.table import DISCO103
from disco._src.storage.download import cache_dir, download

URL = (
    "https://raw.githubusercontent.com/google-deepmind/disco_rl/main/"
    "disco_rl/update_rules/weights/disco_103.npz"
)
SHA256 = "dac840a15b81e8805326363458c33979626172618f620d9e6e170315388530aa"

# What a rule file of ours would say of these weights.
METADATA: dict[str, Any] = {
    "kind": DISCO103.kind,
    "settings": {},
    "agent": DISCO103.defaults.agent,
    "suites": DISCO103.defaults.suites,
    "provenance": {
        "training_envs": list(DISCO103.training_envs),
        "tuning_envs": DISCO103.defaults.tuned_on,
    },
}


def _encoder_layers(published_scope: str, name: str) -> dict[str, str]:
    return {
        f"{published_scope}/mlp/~/linear_0": f"{name}_y_hidden",
        f"{published_scope}/mlp/~/linear_1": f"{name}_y_output",
        f"{published_scope}/mlp_1/~/linear_0": f"{name}_z_hidden",
        f"{published_scope}/mlp_1/~/linear_1": f"{name}_z_output",
        f"{published_scope}/sequential/conv1_d": f"{name}_block_0",
        f"{published_scope}/sequential/conv1_d_1": f"{name}_block_1",
    }


_LIFETIME_SCOPE = "lstm/~/meta_lstm/~unroll"
# Each layer's published name, and its name here.
LAYERS = {
    **_encoder_layers("lstm", "encoder"),
    "lstm/lstm/linear": "trajectory_lstm",
    "lstm/linear": "gate",
    "lstm/linear_1": "summary",
    "lstm/linear_2": "y_target",
    "lstm/linear_3": "z_target",
    "lstm/sequential_1/conv1_d": "policy_block",
    "lstm/linear_4": "policy_target",
    **_encoder_layers(_LIFETIME_SCOPE, "lifetime_encoder"),
    f"{_LIFETIME_SCOPE}/mlp_2/~/linear_0": "lifetime_input",
    f"{_LIFETIME_SCOPE}/lstm/linear": "lifetime_lstm/linear",
}


def fetch() -> Path:
    """The cached weights, downloaded if need be. $DISCO103_URL names a mirror."""
    return download(os.environ.get("DISCO103_URL") or URL, SHA256, cache_dir() / "disco_103.npz")


def is_published_layout(arrays: Mapping[str, np.ndarray]) -> bool:
    return any(name.rpartition("/")[0] in LAYERS for name in arrays)


def rename(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The same weights under this project's names."""
    renamed = {}
    for name, array in arrays.items():
        layer, _, part = name.rpartition("/")
        # The release's action blocks are convolutions of width 1: [1, I, O].
        is_convolution = array.ndim == 3 and len(array) == 1
        renamed[f"{LAYERS.get(layer, layer)}/{part}"] = array[0] if is_convolution else array
    return renamed
