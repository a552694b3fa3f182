"""A shard's version says how its box is read, and an older import is not counted twice."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import disco
from disco.__main__ import main
from disco._src.traces.store import FORMAT_VERSION, write_traces

BOX_TRACES = Path(__file__).parents[1] / "released" / "0.2.0" / "box" / "traces"


@pytest.mark.parametrize(("version", "high"), [(3, np.inf), (4, 5e6), (FORMAT_VERSION, 5e6)])
def test_a_wide_box_has_its_far_bound_only_from_version_4(tmp_path, version, high):
    trace = next(disco.read_traces(BOX_TRACES))
    rollout = dataclasses.replace(trace.rollout, action_space=disco.Box([-2], [5e6]))
    write_traces(tmp_path, [dataclasses.replace(trace, rollout=rollout)])
    [path] = tmp_path.glob("*.npz")
    with np.load(path) as file:
        arrays = dict(file)
    about = json.loads(arrays["metadata"].item())
    assert about["format_version"] == FORMAT_VERSION
    np.savez(path, **arrays | {"metadata": json.dumps(about | {"format_version": version})})
    [read] = disco.read_traces(tmp_path)
    assert read.rollout.action_space == disco.Box([-2], [high])


def test_chats_are_not_imported_beside_0_2_0s_import_of_them(tmp_path, capsys):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": chat}))
    old = tmp_path / "out" / "in_jsonl-d0b63caa"  # As that release named it.
    old.mkdir(parents=True)
    assert main(["convert", str(tmp_path / "in.jsonl"), f"--output={old.parent}"]) == 2
    assert f"{old} holds" in capsys.readouterr().err
    assert list(old.parent.iterdir()) == [old]
