"""On the same episodes, an update is TRL's, and that of an older release."""

import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from builders import KEY
from tiny_models import peers, read_model, sampler_of, write_model

import disco
from disco import Message
from disco._src.language import learning
from disco._src.language.episodes import episode_of
from disco._src.language.learning import LanguageLearner
from disco._src.language.pretrained import weights as pretrained
from disco._src.language.tasks.base import Task
from disco._src.runs.metrics_log import read_metrics

TOKENS, GROUP, TEMPERATURE = 6, 4, 0.9
REWARDS = [0.0, 1.0, 0.5, 3.0, 2.0, -1.0, 0.0, 0.0]
# By our name, the same objective in TRL's settings.
THEIRS = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.2},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    | {"epsilon": 0.05, "epsilon_high": 0.07},
}
RATE = 0.05  # So that the second pass meets the clips.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def played(folder):
    """A model, parameters that all have a gradient, and two groups of unequal episodes."""
    model = read_model(folder)
    rng = np.random.default_rng(0)
    start = jax.device_get(model.init(KEY))
    params = model.place(jax.tree.map(lambda x: x + 0.02 * rng.normal(size=x.shape), start))
    sampler = sampler_of(model, folder, max_turn_tokens=TOKENS, temperature=TEMPERATURE)
    sampler.chat.ends = set(range(1, 265, 4))
    tasks = [Task((Message("user", x),), {}) for x in ("One?", "And two?")]
    episodes = sampler.play(params, tasks, GROUP, [0])
    assert len({len(x.nodes) for x in episodes}) > 2
    return model, params, episodes


def trls_passes(folder, adapter, episodes, rewards, settings):
    """The adapter after two passes of plain gradient descent, and the fraction that was clipped."""
    torch, transformers, peft = peers()
    import datasets
    import trl

    def replay(prompts, trainer):
        paths = [[x.tree.tokens[node] for node in x.tree.path(x.nodes[0])] for x in episodes]
        said = [[int(choice.tokens[0]) for choice in x.choices] for x in episodes]
        return {"prompt_ids": paths, "completion_ids": said, "logprobs": None}

    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = trl.GRPOConfig(
        str(adapter / "trl"),
        per_device_train_batch_size=len(episodes),
        num_generations=GROUP,
        max_completion_length=TOKENS,
        temperature=TEMPERATURE,
        num_iterations=2,
        max_steps=2,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        **settings,
    )
    with torch.enable_grad():
        trainer = trl.GRPOTrainer(
            peft.PeftModel.from_pretrained(base, adapter, is_trainable=True),
            lambda completions, **_: rewards,
            config,
            datasets.Dataset.from_dict({"prompt": ["a", "b"]}),
            rollout_func=replay,
        )
        trainer.train()
    trainer.model.save_pretrained(adapter / "after")
    clipped = [x for key, x in trainer.state.log_history[1].items() if "clip_ratio" in key]
    return adapter / "after", max(clipped)


@pytest.mark.parametrize(("kind", "left_out"), [*((x, None) for x in THEIRS), ("grpo", 1)])
def test_two_passes_over_a_batch_are_trls(folder, played, tmp_path, monkeypatch, kind, left_out):
    model, params, episodes = played
    rewards = [None if number == left_out else x for number, x in enumerate(REWARDS)]
    for episode, reward in zip(episodes, rewards, strict=True):
        episode.score.total = reward
    pretrained.write_trained(tmp_path, model, params, folder)
    with warnings.catch_warnings(action="ignore"):
        theirs, clipped = trls_passes(folder, tmp_path, episodes, rewards, THEIRS[kind])
    assert clipped > 0

    # Adam would hide the gradient's size.
    monkeypatch.setattr(learning, "agent_optimizer", lambda *_, **__: optax.sgd(RATE))
    settings = {"entropy_cost": 0} | ({"max_ratio": 1.2} if kind == "cispo" else {})
    rule = disco.load_rule(kind).updated(settings, {}).rule
    learner = LanguageLearner(model, rule, {}, RATE, None, TEMPERATURE, sample_deviation=True)
    state = learner.init(params)
    for _ in range(2):
        state, _ = learner.update(state, episodes, 1.0, TOKENS)

    def moved(after):
        steps = jax.tree.map(np.subtract, {part: after[part] for part in params}, params)
        return np.concatenate([x.ravel() for x in jax.tree.leaves(steps)])

    ours, wanted = moved(state.params), moved(pretrained.read_adapter(theirs, model))
    assert np.linalg.norm(ours - wanted) < 1e-4 * np.linalg.norm(wanted)


def test_an_older_releases_episodes_give_the_update_that_it_stored(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "released" / "0.2.0" / "language")
    model = read_model(Path("pretrained"), adapter="run/warmup/adapter")
    chat = pretrained.read_chat_format(Path("pretrained"))
    episodes = [episode_of(x, chat, 100) for x in disco.read_traces("run/traces")]
    learner = LanguageLearner(model, disco.load_rule("grpo").rule, {}, 5e-4, 1.0, 1.0)
    state = learner.init(pretrained.read_adapter(Path("run/warmup/adapter"), model))
    state, metrics = learner.update(state, episodes, 1.0, 2)
    [row] = read_metrics(Path("run"))
    assert metrics == pytest.approx({key: row[key] for key in metrics}, rel=1e-4)
    stored = pretrained.read_adapter(Path("run/adapter"), model)
    for ours, theirs in zip(*map(jax.tree.leaves, (state.params, stored)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
