"""What each release stored still opens, and its work directories resume."""

import contextlib
import gzip
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy as safetensors
import surface
from builders import assert_close, assert_identical
from packaging.version import Version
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
from disco._src.search.sweeps.study_file import read_study
from disco._src.search.sweeps.sweep_file import read_sweep
from disco._src.search.tuning.tuning_file import read_searches
from experiments import meta_train

RELEASES = Path(__file__).parents[1] / "released"


def releases_since(first):
    """A fixture that works in a copy of each, as its files name each other by relative paths."""
    folders = [x for x in sorted(RELEASES.iterdir()) if Version(x.name) >= Version(first)]

    @pytest.fixture(params=folders, ids=lambda path: path.name)
    def fixture(request, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
        return Path.cwd()

    return fixture


release, since_0_2, since_0_3 = map(releases_since, ("0.1.0", "0.2.0", "0.3.0"))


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


def assert_checkpoint_holds_the_rule(directory):
    stored = disco.load_rule(directory / "rule.npz")
    config = load_discovery_config(str(directory / "config.json"), {}).config
    assert_holds(config.model_dump(), json.loads((directory / "config.json").read_text()))
    discovery = DiscoveryRun(config).discovery
    with Checkpoints(directory, discovery.saved(discovery.state_shapes())) as checkpoints:
        state = checkpoints.restore(latest_step(directory))
    assert state.step == stored.provenance["meta_steps"] > 0
    assert_identical(jax.device_get(state.rule_params), jax.device_get(stored.params))


@pytest.mark.parametrize("run", ["meta_gradient", "evolution", "lpg"])
def test_a_checkpoint_and_a_rule_file_open_and_hold_the_same_weights(release, run):
    assert_checkpoint_holds_the_rule(release / run)


def assert_goes_on(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    flags = [f"--config={run / 'config.json'}", "--config.meta_steps=3", f"--workdir={run}"]
    assert meta_train.main(flags) == 0
    *earlier, new = read_metrics(run)
    assert_holds(earlier, list(map(json.loads, lines)))
    assert (new["step"], new["non_finite_agents"]) == (3, 0)


@pytest.mark.parametrize(
    "name",
    ["evolution", *(pytest.param(x, marks=pytest.mark.slow) for x in ("meta_gradient", "lpg"))],
)
def test_a_discovery_goes_on(release, name):
    assert_goes_on(release / name)


@pytest.mark.slow
def test_a_controllers_discovery_goes_on_in_the_middle_of_its_lifetimes(since_0_3):
    assert_checkpoint_holds_the_rule(run := since_0_3 / "controller")
    _, last = map(disco.load_rule, sorted(run.glob("rule_history/*.npz")))
    assert_identical(last.params, disco.load_rule(run / "rule.npz").params)
    assert_goes_on(run)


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


def test_a_tuning_its_rule_and_a_suite_file_open(since_0_2):
    [search] = read_searches(Path("tuning"))
    assert_holds(
        [search.model_dump()], json.loads(Path("tuning/tuning.json").read_text())["searches"]
    )
    assert "catch/3x3" in disco.load_rule("tuning/actor_critic.npz").suites
    assert [game.env for game in read_suite("suite.toml").splits["test"]] == ["catch/4x3"]


def test_an_agent_of_real_valued_actions_gives_the_logits_that_its_traces_hold(since_0_2):
    [agent] = map(disco.load_agent, Path("box/agents").glob("*.npz"))
    steps = next(iter(disco.read_traces("box/traces"))).rollout
    logits, _ = agent.policy(steps.observation[:-1, 0], steps.first[:-1, 0], None)
    assert_close(logits[:, None], steps.behaviour_logits)


@pytest.mark.parametrize("name", ["mixed", "bsuite"])
def test_an_agent_with_mixed_actions_or_a_history_gives_its_traces_logits(since_0_3, name):
    [agent] = map(disco.load_agent, Path(name, "agents").glob("*.npz"))
    steps = next(iter(disco.read_traces(f"{name}/traces"))).rollout
    memory = agent.initial_memory(1)
    if name == "bsuite":
        with pytest.raises(disco.InputError, match="this agent has a memory"):
            agent.policy(steps.observation[0], steps.first[0], None)
    for step, expected in enumerate(steps.behaviour_logits):
        logits, memory = agent.policy(steps.observation[step], steps.first[step], memory)
        assert_close(logits, expected)


def test_bsuites_log_a_study_and_a_profile_open_whole(since_0_3):
    [record] = read_results(Path("bsuite"))
    assert_holds([record], json.loads(Path("bsuite/results.json").read_text()))
    assert record["episode_log"]["episodes"][-1] == record["episode_budget"] == 10_000
    stored = json.loads(Path("study/held_out/study.json").read_text())
    assert_holds(read_study(Path("study/held_out")).model_dump(), stored)
    assert json.loads(gzip.decompress(Path("profile/profile.json.gz").read_bytes()))["traceEvents"]


@pytest.mark.slow
def test_a_study_gains_a_test_seed_and_replaces_its_own_export(since_0_3):
    records = json.loads(Path("study/held_out/results.json").read_text())
    assert main([*Path("study/command.txt").read_text().split(), "--test_seeds=2"]) == 0
    found = read_results(Path("study/held_out"))
    assert_holds([x for x in found if x["seed"] == 0], records)
    exported = Path("study/figures/results.csv").read_text().splitlines()
    assert len(exported) - 1 == len(found) == 2 * len(records)


def arguments_of(directory, start=0):
    return read_starts(Path(directory))[start].arguments


def assert_gains_a_seed(directory):
    """Its own command keeps its records, traces and agents, and adds only a new seed's."""
    records = json.loads(Path(directory, "results.json").read_text())
    kept = [*Path(directory).glob("agents/*.npz"), *Path(directory).glob("traces/*/*.npz")]
    stored = {path: path.read_bytes() for path in kept}
    assert main(["evaluate", *arguments_of(directory), "--seeds=2"]) == 0
    found = read_results(Path(directory))
    assert_holds([x for x in found if x["seed"] == 0], records)
    assert [x["env"] for x in found if x["seed"] == 1] == [x["env"] for x in records]
    assert {path: path.read_bytes() for path in kept} == stored
    assert len(list(Path(directory).glob("agents/*.npz"))) == len(found)
    assert len(list(Path(directory, "traces").iterdir())) == len(found)


@pytest.mark.slow
def test_an_evaluation_goes_on(release):
    assert_gains_a_seed(".")


@pytest.mark.slow
def test_an_evaluation_with_real_valued_actions_goes_on(since_0_2):
    assert_gains_a_seed("box")


@pytest.mark.slow
def test_an_analysis_is_kept_beside_a_new_one(release):
    [stored] = json.loads(Path("analysis.json").read_text())["analyses"]
    flags = [x.replace("catch/3x3", "catch/4x3") for x in arguments_of(".", start=1)]
    assert main(["analyze", *flags]) == 0
    earlier, new = read_analyses(release)
    assert_holds(earlier.model_dump(), stored)
    assert new.env == "catch/4x3"


@pytest.mark.slow
def test_a_sweep_keeps_its_point_and_runs_a_new_one(release):
    records = json.loads(Path("sweep/seed=0/results.json").read_text())
    flags = [x for x in arguments_of("sweep/seed=0") if "--config.seed=" not in x]
    assert main(["sweep", *flags, "--sweep=seed=0,1", "--parallel=1", "--workdir=sweep"]) == 0
    assert_holds(read_results(Path("sweep/seed=0")), records)
    assert [point.name for point in read_sweep(Path("sweep"))] == ["seed=0", "seed=1"]
    assert [x["seed"] for x in read_results(Path("sweep/seed=1"))] == [1]


@pytest.mark.slow
def test_a_tuning_keeps_its_trial_and_makes_another(since_0_2):
    [stored] = json.loads(Path("tuning/tuning.json").read_text())["searches"]
    assert main(["tune", *arguments_of("tuning"), "--trials=2"]) == 0
    [search] = read_searches(Path("tuning"))
    *earlier, _ = search.model_dump()["trials"]
    assert_holds(earlier, stored["trials"])


def test_every_archive_opens(release):
    for path in release.rglob("*.npz"):
        if path.name.endswith(".traces.npz"):
            assert list(disco.read_traces(path, pytest.fail))
        elif path.parent.name == "agents":
            assert disco.load_agent(path).params
        elif path.parent.name not in ("lifetimes", "rows"):  # Other tests resume these.
            with np.load(path) as file:
                kind = json.loads(file["metadata"].item())["kind"]
            assert disco.load_rule(path).kind == kind


@pytest.mark.slow
def test_a_report_covers_every_run(release):
    assert main(["report", "."]) == 0
    page = Path("report.html").read_text(encoding="utf-8")
    for name in ("meta_gradient", "evolution", "lpg", "sweep/seed=0", "tools/find_word"):
        assert name in page


def test_a_stopped_lifetime_goes_on_from_where_it_was(since_0_2, monkeypatch):
    starts, advance = [], Training.advance

    def recorded(self, algorithm, lives, states, span, *rest):
        starts.append(span.start)
        return advance(self, algorithm, lives, states, span, *rest)

    monkeypatch.setattr(Training, "advance", recorded)
    assert main(Path("stopped/command.txt").read_text().split()) == 0
    assert min(starts) > 0 and len(read_results(Path("stopped"))) == 1


@needs_sandbox
def test_a_language_models_checkpoints_give_its_adapters_again(since_0_2, monkeypatch):
    monkeypatch.chdir("language")
    adapters = {path: path.read_bytes() for path in Path("run").rglob("adapter_model.safetensors")}
    records, rows = read_results(Path("run")), read_metrics(Path("run"))
    for path in (*adapters, Path("run/results.json")):
        path.unlink()
    is_held_out = Path("held_out.jsonl").exists()
    with contextlib.nullcontext() if is_held_out else pytest.warns(match="not held out"):
        assert_holds(disco.train_lm("run/config.json", "run"), records)
    assert read_metrics(Path("run")) == rows
    for path, stored in adapters.items():
        assert_identical(safetensors.load(stored), safetensors.load_file(path))
    assert (len(adapters), len(list(disco.read_traces("run/traces")))) == (2, 2)
