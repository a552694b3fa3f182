"""The tool tasks: their text agrees with their rewards, and only replies tell anything."""

import functools
import re

import jax
import numpy as np
import pytest
from builders import KEY, uniform_policy

import disco
from disco._src.envs import suites
from disco._src.envs.tools.tasks import TASKS
from disco._src.evaluation.lifetimes.scoring import score_episodes
from disco._src.evaluation.results import read_results
from experiments import evaluate, meta_train

WORLDS = 4000


@functools.cache
def openings(name):
    env = disco.make_env(name)
    states, _ = jax.jit(jax.vmap(lambda key: env.reset(None, key)))(jax.random.split(KEY, WORLDS))
    return env, jax.device_get(states)


def solve(name, prompt, files, ask):
    """From the text alone. `ask` calls the task's tool on a file."""
    if name == "tools/longest_file":
        return max((x for x in files if x.endswith(".py")), key=lambda x: int(ask(x).split()[0]))
    if name == "tools/find_word":
        return next((x for x in files[:-1] if prompt.split('"')[1] in ask(x)), files[-1])
    [file] = [x for x in files if x.endswith(".start")]
    while following := re.fullmatch(r"See (.*)\.", ask(file)):
        file = following[1]
    return file


@pytest.mark.parametrize("name", TASKS)
def test_one_who_reads_the_text_is_always_paid_and_any_other_answer_never(name):
    env, states = openings(name)
    step, legal = jax.jit(env.step), jax.jit(env.action_mask)
    for number in range(40):
        state = jax.tree.map(lambda x, number=number: x[number], states)
        narrate, actions = env.narrator(None, state), [0]
        text = narrate(actions)
        files = text.messages[-1].content.split()

        def ask(file, narrate=narrate, actions=actions, files=files):
            actions.append(1 + files.index(file))
            return narrate(actions).messages[-1].content

        answer = files.index(solve(name, text.task, files, ask))
        for action in actions:
            assert legal(None, state)[action]
            after = step(None, state, action, KEY)
            assert (after.reward, after.terminated) == (0, False)
            state = after.state
        for file in range(len(files)):
            action = env.num_actions - len(files) + file
            end = step(None, state, action, KEY)
            assert (end.reward, end.terminated) == (file == answer, True)
            [call] = narrate([*actions, action]).messages[-1].calls
            assert (call.name, call.arguments) == ("final_answer", {"path": files[file]})


@pytest.mark.parametrize(("name", "chance"), [*zip(TASKS, (1 / 3, 1 / 6, 1 / 5), strict=True)])
def test_after_ls_alone_the_best_guess_is_at_chance(name, chance):
    env, states = openings(name)
    seen = jax.vmap(lambda state: env.step(None, state, 0, KEY).observation)(states)
    right = np.asarray(jax.vmap(env.right_file)(states.world))
    _, kind = np.unique(seen, axis=0, return_inverse=True)
    assert kind.max() < 10  # So each is seen often, and none can hide a clue.
    best = sum(np.bincount(right[kind == k]).max() for k in range(kind.max() + 1)) / WORLDS
    assert chance - 0.02 < best < chance + 0.04


@pytest.mark.parametrize("name", [*TASKS, "tools/longest_file:disable=wc"])
def test_the_random_score_is_exact(name):
    env = disco.make_env(name)
    play = jax.jit(lambda: score_episodes(env, None, uniform_policy(env), None, 40_000, 9, KEY))
    (score, unfinished), exact = play(), env.reference_scores(None)
    assert (score, unfinished) == (pytest.approx(exact.random, abs=0.006), 0)
    assert (suites.reference_scores(name) or exact) == pytest.approx(exact, abs=1e-3)


def test_only_ls_comes_first_no_call_repeats_and_the_turns_run_out():
    env = disco.make_env("tools/follow_chain")
    state, seen = env.reset(None, KEY)
    assert not seen.any()
    assert env.action_mask(None, state).tolist() == [True] + [False] * 12
    for action in range(6):
        after = env.step(None, state, action, KEY)
        state = after.state
        assert env.action_mask(None, state).tolist() == [x > action for x in range(13)]
        assert (after.terminated, after.reward) == (action == 5, 0)
    with pytest.raises(disco.InputError, match="unknown tool 'wcc'; did you mean 'wc'"):
        disco.make_env("tools/longest_file:disable=wcc")


@pytest.mark.slow
def test_grpo_learns_the_first_task_and_without_wc_stays_at_chance(tmp_path):
    envs = ["--env=tools/longest_file", "--env=tools/longest_file:disable=wc"]
    flags = ["--config=configs/grpo.py", "--rule=grpo", "--steps=200000", "--seeds=1"]
    assert evaluate.main([*flags, *envs, f"--workdir={tmp_path}"]) == 0
    sighted, blind = (run["score"] for run in read_results(tmp_path))
    assert sighted > 0.5
    assert blind == pytest.approx(1 / 3, abs=0.035)


@pytest.mark.slow
def test_a_discovery_runs_on_groups(tmp_path):
    small = {"meta_steps": 2, "envs": "tools/find_word", "validation.envs": "()"}
    small |= {"agent.network.torso": 8, "agent.network.memory_size": 4, "population.size": 1}
    small |= {f"rule.{part}": False for part in ("predictions", "aux_policy", "lifetime_network")}
    flags = [f"--config.{key}={value}" for key, value in small.items()]
    assert meta_train.main(["--config=configs/tool_use.py", *flags, f"--workdir={tmp_path}"]) == 0
    before, after = (disco.load_rule(tmp_path / f"{x}rule.npz") for x in ("untrained_", ""))
    assert after.rule.settings.group_advantage
    assert (before.params["mixture"]["q_values"] != after.params["mixture"]["q_values"]).all()
