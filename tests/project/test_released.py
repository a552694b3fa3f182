"""What each release offered still works, and what it stored still opens."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy as safetensors
import surface
from builders import assert_close, assert_identical
from tiny_models import needs_sandbox

import disco
from disco.__main__ import main
from disco._src.analysis.analysis_file import read_analyses
from disco._src.core.trees import digest
from disco._src.evaluation.lifetimes.training import Training
from disco._src.evaluation.results import read_results
from disco._src.meta.run.config import load_discovery_config
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runs.checkpoints import Checkpoints, latest_step
from disco._src.runs.metrics_log import read_metrics
from disco._src.runs.run_record import read_starts
from disco._src.runs.suite_file import read_suite
from disco._src.search.sweeps.sweep_file import read_sweep
from disco._src.search.tuning.tuning_file import read_searches
from experiments import meta_train

RELEASES = Path(__file__).parents[1] / "released"


@pytest.fixture(params=sorted(RELEASES.iterdir()), ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


@pytest.fixture(params=sorted(RELEASES.iterdir())[1:], ids=lambda path: path.name)
def later_release(request, tmp_path, monkeypatch):
    """After the first. Its files name each other by relative paths."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


def assert_holds(read, stored):
    """All that was `stored` is in what was `read`, which may have gained keys."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format_version"}:
            assert_holds(read[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored or (stored is None and np.isnan(read))


def test_the_api_page_has_every_export_with_its_real_arguments():
    calls = surface.documented_calls()
    assert {call.partition("(")[0].partition(".")[0] for call in calls} == set(disco.__all__)
    for call in calls:
        surface.check_call(call)


@pytest.mark.parametrize(
    "call",
    [
        "make_env(title)",
        "save_rule(path, stored=)",
        "Head(per_action=)",
        "collect_groups(env, task, policy, key, length)",
    ],
)
def test_a_changed_signature_would_be_noticed(call):
    with pytest.raises(AssertionError):
        surface.check_call(call)


def test_every_name_flag_and_key_is_still_there(release):
    promised = (release / "surface.txt").read_text().splitlines()
    calls = {line for line in promised if line.startswith("api ")}
    assert set(promised) - calls <= set(surface.command_line())
    for call in calls:
        surface.check_call(call.removeprefix("api "))


@pytest.mark.parametrize("run", ["meta_gradient", "evolution", "lpg"])
def test_a_checkpoint_and_a_rule_file_open_and_hold_the_same_weights(release, run):
    directory, stored = release / run, disco.load_rule(release / run / "rule.npz")
    config = load_discovery_config(str(directory / "config.json"), {}).config
    assert_holds(config.model_dump(), json.loads((directory / "config.json").read_text()))
    with Checkpoints(directory, DiscoveryRun(config).discovery.state_shapes()) as checkpoints:
        state = checkpoints.restore(latest_step(directory))
    assert state.step == stored.provenance["meta_steps"] > 0
    assert_identical(jax.device_get(state.rule_params), jax.device_get(stored.params))


def test_a_discovery_goes_on(release):
    run = release / "evolution"
    lines = (run / "metrics.jsonl").read_text().splitlines()
    flags = [f"--config={run / 'config.json'}", "--config.meta_steps=3", f"--workdir={run}"]
    assert meta_train.main(flags) == 0
    *earlier, new = read_metrics(run)
    assert_holds(earlier, list(map(json.loads, lines)))
    assert (new["step"], new["non_finite_agents"]) == (3, 0)


def test_records_open_whole(release):
    records = read_results(release)
    assert_holds(records, json.loads((release / "results.json").read_text()))
    weights = disco.load_rule(release / records[0]["rule"]).params
    assert digest(weights) == records[0]["rule_digest"]
    for name, key, read in (
        ("run.json", "starts", read_starts),
        ("analysis.json", "analyses", read_analyses),
        ("sweep/sweep.json", "points", read_sweep),
    ):
        items = [item.model_dump() for item in read((release / name).parent)]
        assert items
        assert_holds(items, json.loads((release / name).read_text())[key])


def test_a_saved_agent_gives_the_logits_that_its_traces_hold(release):
    agents = {x.design.origin.env: x for x in map(disco.load_agent, release.glob("agents/*.npz"))}
    traces = list(disco.read_traces(release / "traces"))
    assert [trace.origin.env for trace in traces] == ["catch/3x3"] * 2 + ["tools/find_word"] * 2
    for trace in traces:
        steps = trace.rollout
        observation = jax.tree.map(lambda x: x[:-1, 0], steps.observation)
        logits, _ = agents[trace.origin.env].policy(observation, steps.first[:-1, 0], None)
        assert_close(
            disco.mask_logits(logits[:, None], steps.legal_actions), steps.behaviour_logits
        )
        assert trace.reward == steps.reward.sum()
    calls = [call for message in trace.conversation.messages for call in message.calls]
    assert (calls[0].name, len(calls)) == ("ls", len(steps.action))


def test_a_tuning_its_rule_and_a_suite_file_open(later_release):
    [search] = read_searches(Path("tuning"))
    assert_holds(
        [search.model_dump()], json.loads(Path("tuning/tuning.json").read_text())["searches"]
    )
    assert "catch/3x3" in disco.load_rule("tuning/actor_critic.npz").suites
    assert [game.env for game in read_suite("suite.toml").splits["test"]] == ["catch/4x3"]


def test_an_agent_of_real_valued_actions_gives_the_logits_that_its_traces_hold(later_release):
    [agent] = map(disco.load_agent, Path("box/agents").glob("*.npz"))
    steps = next(iter(disco.read_traces("box/traces"))).rollout
    logits, _ = agent.policy(steps.observation[:-1, 0], steps.first[:-1, 0], None)
    assert_close(logits[:, None], steps.behaviour_logits)


def test_a_stopped_lifetime_goes_on_from_where_it_was(later_release, monkeypatch):
    starts, advance = [], Training.advance

    def recorded(self, algorithm, lives, states, span, *rest):
        starts.append(span.start)
        return advance(self, algorithm, lives, states, span, *rest)

    monkeypatch.setattr(Training, "advance", recorded)
    assert main(Path("stopped/command.txt").read_text().split()) == 0
    assert min(starts) > 0 and len(read_results(Path("stopped"))) == 1


@needs_sandbox
def test_a_language_models_checkpoints_give_its_adapters_again(later_release, monkeypatch):
    monkeypatch.chdir("language")
    adapters = {path: path.read_bytes() for path in Path("run").rglob("adapter_model.safetensors")}
    records, rows = read_results(Path("run")), read_metrics(Path("run"))
    for path in (*adapters, Path("run/results.json")):
        path.unlink()
    with pytest.warns(match="not held out"):
        assert_holds(disco.train_lm("run/config.json", "run"), records)
    assert read_metrics(Path("run")) == rows
    for path, stored in adapters.items():
        assert_identical(safetensors.load(stored), safetensors.load_file(path))
    assert (len(adapters), len(list(disco.read_traces("run/traces")))) == (2, 2)
