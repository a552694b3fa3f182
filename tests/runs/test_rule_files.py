"""Rule files load with no config, and a bad one is named with its fault."""

import io
import json
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from builders import KEY, RULES, assert_identical

import disco
from disco import AgentSettings, InputError, StoredRule, load_rule, make_rule, save_rule
from disco._src.storage import archives

AGENT = AgentSettings().updated({"network": {"torso": (7, 3)}, "updates_per_rollout": 4})


@pytest.fixture(scope="module")
def stored():
    rule = RULES["residual_disco"]
    return StoredRule("disco", rule, jax.jit(rule.init_params)(KEY), AGENT, {"seed": 3})


@pytest.fixture
def path(stored, tmp_path):
    save_rule(tmp_path / "rule.npz", stored)
    return tmp_path / "rule.npz"


def rewrite(path, metadata=(), arrays=()):
    with np.load(path) as file:
        contents = dict(file)
    contents["metadata"] = json.dumps(json.loads(str(contents["metadata"])) | dict(metadata))
    np.savez(path, **{k: v for k, v in (contents | dict(arrays)).items() if v is not None})


def assert_refused(path, message):
    with pytest.raises(InputError, match=message) as caught:
        load_rule(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_rule_comes_back_whole(stored, path):
    loaded = load_rule(path)
    assert_identical(loaded.params, stored.params)
    assert loaded.rule.settings == stored.rule.settings
    assert (loaded.kind, loaded.agent, loaded.provenance) == ("disco", AGENT, {"seed": 3})


def test_numpy_alone_reads_the_file(path):
    with np.load(path, allow_pickle=False) as file:
        metadata = json.loads(str(file["metadata"]))
        assert file["params/gate/w"].shape == (4, 6)
    assert (metadata["format"], metadata["format_version"]) == ("disco.rule", 4)


def test_a_file_cut_short_anywhere_says_so(path):
    content = path.read_bytes()
    for length in [0, 1, 2, *range(30, len(content), 997), len(content) - 1]:
        path.write_bytes(content[:length])
        assert_refused(path, "is cut short")


def test_a_changed_byte_is_noticed_or_harmless(stored, path):
    content, refused = path.read_bytes(), 0
    for position in np.random.default_rng(0).integers(len(content), size=60):
        damaged = bytearray(content)
        damaged[position] ^= 0xFF
        path.write_bytes(damaged)
        try:
            assert_identical(load_rule(path).params, stored.params)
        except InputError:
            refused += 1
    assert refused > 30


def test_files_of_other_kinds_say_so(path):
    path.write_text("<html>404</html>")
    assert_refused(path, "another kind of file: it is not an .npz")
    np.savez(path, weights=np.ones(3))
    assert_refused(path, "another kind of file: it holds arrays, but no rule")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")
    assert_refused(path, "another kind of file: it holds 'notes.txt'")


@pytest.mark.parametrize(
    ("metadata", "arrays", "message"),
    [
        ({"format_version": 5}, {}, "from a newer version of disco: its format is 5"),
        ({"format_version": "1"}, {}, "is damaged: its format version is '1'"),
        ({"format": "disco.checkpoint"}, {}, "another kind of file"),
        ({"kind": "dsco"}, {}, "did you mean 'disco'"),
        ({"agent": {"num_envs": 0}}, {}, "agent.num_envs = 0"),
        ({"suites": {"atari": {"agnet": {}}}}, {}, "should be 'agent' or 'rule'"),
        ({"provenance": {"training_envs": 3}}, {}, "its provenance is damaged: training_envs"),
        ({}, {"params/gate/w": None}, "'gate/w' is missing"),
        ({}, {"params/extra": np.ones(1)}, "'extra' is unknown"),
        ({}, {"params/gate/b": np.ones(5)}, r"has shape \(5,\), and the rule needs \(6,\)"),
        ({}, {"params/gate/b": np.full(6, np.nan)}, "does not hold finite floats"),
        ({}, {"params/gate/b": np.array([{}] * 6)}, "pickled objects, which are never loaded"),
    ],
)
def test_wrong_contents_are_named(path, metadata, arrays, message):
    rewrite(path, metadata, arrays)
    assert_refused(path, message)


def test_a_file_that_unpacks_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 2**20)
    np.savez_compressed(path, zeros=np.zeros(3 * 2**20, np.uint8))
    assert_refused(path, "unpacks to 3 MiB, and the limit is 1 MiB")


def test_a_header_that_promises_terabytes_is_not_believed(path):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.npy", header.getvalue())
    assert_refused(path, "cut short or damaged")


def test_code_that_a_file_names_runs_only_with_permission(tmp_path):
    code, callback, path = tmp_path / "mine.py", tmp_path / "ran", tmp_path / "rule.npz"
    code.write_text(
        f"open({str(callback)!r}, 'w').close()\n"
        "from disco._src.rules.baselines.actor_critic import ActorCritic as Mine\n"
    )
    save_rule(path, StoredRule(f"{code}:Mine", make_rule("actor_critic"), {}, AGENT))
    assert_refused(path, "if you trust that, pass --allow_import")
    assert not callback.exists()
    assert load_rule(path, allow_import=True).agent == AGENT
    assert callback.exists()


def test_a_failed_save_leaves_the_old_file_whole(stored, path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    content = path.read_bytes()
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_rule(path, stored)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_wrong_sources_are_explained(path):
    for source, message in [
        ("disco-103", "did you mean 'disco103'"),
        ("runs/none/rule.npz", "the rule file runs/none/rule.npz does not exist"),
        (path.parent, "is a directory, not a rule file; did you mean .*rule.npz"),
        ("disco._src.rules.disco.rule:DiscoRule", "has parameters: discover them"),
    ]:
        with pytest.raises(InputError, match=message):
            load_rule(source)


def test_settings_may_change_only_while_the_parameters_still_fit(stored):
    changed = stored.updated({"discount": 0.5}, {"learning_rate": 0.1})
    assert (changed.rule.settings.discount, changed.agent.learning_rate) == (0.5, 0.1)
    assert changed.agent.network == AGENT.network
    with pytest.raises(InputError, match="and the rule needs"):
        stored.updated({"trajectory_size": 9}, {})


@pytest.mark.slow
def test_the_shipped_rule_is_small_and_has_seen_none_of_its_test_games():
    shipped = load_rule("minidisco")
    assert (Path(disco.__file__).parent / "_src" / "rules" / "minidisco.npz").stat().st_size < 1e6
    assert shipped.has_seen("gymnax/Breakout-MinAtar") == "training"
    assert shipped.has_seen("gymnax/Acrobot-v1") == "tuning"
    small = ["UmbrellaChain-bsuite", "DiscountingChain-bsuite", "FourRooms-misc"]
    for game in [*small, "SpaceInvaders-MinAtar", "Asterix-MinAtar", "Freeway-MinAtar"]:
        assert shipped.has_seen(f"gymnax/{game}") is None
    evaluator = disco.Evaluator(disco.make_env("catch/5x5"), shipped.rule, shipped.agent)
    assert evaluator.run(shipped.params, [0], 15_000)[0].score > 0.9
