"""The forms in which an environment may give its evaluation tasks."""

from typing import NamedTuple

import jax.numpy as jnp
import pytest

import disco

AGENT = disco.AgentSettings().updated(
    {"network": {"torso": ()}, "num_envs": 1, "rollout_length": 1}
)


class Pair(NamedTuple):
    a: float
    b: float


def evaluator(sample, tasks):
    class Sum(disco.Environment):
        """One step, which pays the sum of the task's two numbers."""

        num_actions = 2

        def sample_task(self, key):
            return sample

        def evaluation_tasks(self, key):
            return tasks

        def reset(self, task, key):
            return 0, jnp.zeros(1)

        def step(self, task, state, action, key):
            a, b = task.values() if isinstance(task, dict) else task
            return disco.Step(0, jnp.zeros(1), a + b, True)

    scoring = disco.ScoringSettings(episodes=1)
    return disco.Evaluator(Sum(), disco.make_rule("actor_critic"), AGENT, scoring)


A, B = jnp.array([1.0, 2.0]), jnp.array([10.0, 20.0])


def test_stacked_tasks_are_split_along_their_first_axis_and_not_by_field():
    [result] = evaluator(Pair(0.0, 0.0), Pair(A, B)).run({}, [0], 1)
    assert result.task_scores == [11, 22]


@pytest.mark.parametrize(
    ("sample", "tasks"),
    [
        ({"a": 0, "b": 0}, {"a": jnp.ones(3), "b": jnp.ones(3)}),
        ((0, 0), (jnp.ones(3), jnp.ones(3))),
        ((0, 0), ((1, 2), (3, 4), (5, 6))),
        (A, jnp.ones((3, 2))),
        (A, [A, B, A]),
    ],
)
def test_tasks_are_counted_in_every_form(sample, tasks):
    assert evaluator(sample, tasks).num_updates(1, 1) == 3


@pytest.mark.parametrize(
    "tasks", [[], None, (1, 2), (A, jnp.ones(3)), [(1, 2), (A, B)], [("easy", 1)], {"easy": (1, 2)}]
)
def test_other_forms_are_refused(tasks):
    with pytest.raises(disco.InputError, match="as a list, or stacked"):
        evaluator((0, 0), tasks).run({}, [0], 1)
