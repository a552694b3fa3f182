"""Learning from traces, and saved agents."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from builders import spell

import disco
from disco._src.evaluation.results import read_results
from disco._src.offline import training
from disco._src.traces.store import write_traces
from disco._src.traces.trace import Origin, traces_of
from experiments import evaluate, play, train_offline

TEACHER = np.array([0.6, 0.3, 0.1])
SMALL = ["--config.network.torso=()", "--config.updates=600", "--config.learning_rate=0.05"]
SMALL += ["--config.weight_decay=0"]


def write_bandit(folder, origin=None):
    """1,000 pulls, of which half are the first arm and half the last. Only the last pays."""
    actions = np.repeat([[0, 2]], 500, axis=1).astype(np.int32)
    batch = dataclasses.replace(
        spell(*"T" * 1000),
        observation=np.ones((2, 1000, 1), np.float32),
        action=actions,
        reward=np.float32(actions == 2),
        behaviour_logits=np.broadcast_to(np.float32(np.log(TEACHER)), (1, 1000, 3)),
    )
    write_traces(folder, traces_of(batch, origin or Origin("bandit")))


def learned(folder, *flags):
    assert train_offline.main([str(folder), *SMALL, *flags, f"--output={folder / 'a.npz'}"]) == 0
    logits, _ = disco.load_agent(folder / "a.npz").policy(np.ones((1, 1)), np.ones(1, bool), None)
    return jax.nn.softmax(logits)[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--method=imitation"], [0.5, 0, 0.5]),
        (["--method=imitation", "--rewarded_only"], [0, 0, 1]),
        (["--method=distillation"], TEACHER),
        # The advantages are one deviation either way, so the weights are 1/e and e.
        (
            ["--method=awr", "--config.rule.temperature=1"],
            [1 / (1 + np.e**2), 0, 1 / (1 + np.e**-2)],
        ),
    ],
)
def test_each_method_ends_at_its_known_policy(tmp_path, flags, expected):
    write_bandit(tmp_path)
    np.testing.assert_allclose(learned(tmp_path, *flags), expected, atol=0.03)


def test_data_that_outgrows_the_pool_is_all_learned_from(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_POOL_WINDOWS", 128)
    write_bandit(tmp_path)
    policy = learned(tmp_path, "--method=imitation", "--config.learning_rate=0.02")
    np.testing.assert_allclose(policy, [0.5, 0, 0.5], atol=0.1)


def test_what_cannot_be_learned_from_is_refused(tmp_path, capsys):
    def error(folder, *flags):
        assert train_offline.main([str(tmp_path / folder), f"--output={tmp_path}/a", *flags]) == 2
        return capsys.readouterr().err

    write_bandit(tmp_path / "log", Origin("log", knows_policy=False))
    assert "no behaviour probabilities" in error("log", "--method=distillation")
    assert "did you mean 'imitation'" in error("log", "--method=imitate")
    assert "has 2 actions" in error("log", "--method=awr", "--env=gymnax/CartPole-v1")
    write_bandit(tmp_path / "own", Origin("own", env="evil.py:Env"))
    learned(tmp_path / "own", "--method=imitation")
    assert "will not be scored: it needs the code 'evil.py:Env'" in capsys.readouterr().err
    assert "are different tasks" in error(".", "--method=imitation")
    assert "does not exist" in error("nowhere", "--method=imitation")


def score_in(text):
    return float(re.search(r"score on \S+: (\S+)", text)[1])


def test_an_agent_is_saved_played_again_and_imitated_on_its_own_task(tmp_path, capsys):
    flags = [
        "--rule=actor_critic",
        "--env=generated/validation/bandit",
        "--seeds=1",
        "--steps=9000",
    ]
    flags += [f"--{name}={tmp_path / name}" for name in ("workdir", "save_agents")]
    assert evaluate.main([*flags, "--config.seed=3", "--config.episodes=4000"]) == 0
    [record], files = read_results(tmp_path / "workdir"), sorted(tmp_path.glob("save_agents/*"))
    assert len(files) == 2
    assert abs(record["task_scores"][0] - record["task_scores"][1]) > 0.2
    capsys.readouterr()

    recording = [f"--save_traces={tmp_path / 'traces'}", "--config.traces.num_groups=200"]
    assert play.main([str(files[1]), "--config.episodes=4000", *recording]) == 0
    assert score_in(capsys.readouterr().out) == pytest.approx(record["task_scores"][1], abs=0.05)
    flags = ["--method=distillation", *SMALL, "--config.episodes=4000", f"--output={tmp_path}/b"]
    assert train_offline.main([str(tmp_path / "traces"), *flags]) == 0
    assert score_in(capsys.readouterr().out) == pytest.approx(record["task_scores"][1], abs=0.05)

    with pytest.raises(disco.InputError, match="it holds an agent, but no rule"):
        disco.load_rule(files[0])
    files[0].write_bytes(files[0].read_bytes()[:-9])
    assert play.main([str(files[0])]) == 2
    assert "cut short" in capsys.readouterr().err
