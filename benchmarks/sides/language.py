"""One step of GRPO on the model of configs/shell.py, as work to be timed. No command is run."""

from collections.abc import Callable
from typing import Any

import jax

from disco._src.language.run.language_run import LanguageRun
from disco._src.language.tasks.base import Task
from disco._src.language.tasks.sources import TaskSource
from disco._src.language.tasks.task_file import Uses


def one_turn(tokens: int) -> dict[str, Any]:
    """Changes to the config: one turn of so many tokens, and the plain loss, as TRL's is."""
    turn = {"max_turns": 1, "max_turn_tokens": tokens, "system": "Use $ to run a command."}
    plain = {"entropy_cost": 0, "kl_cost": 0, "forward_kl": False}
    return {"warmup.steps": 0, "episodes": turn, "rule": plain}


def tasks_of(run: LanguageRun) -> list[Task]:
    return TaskSource(run.config.tasks.train, Uses()).batch("timed", 0, run.config.num_groups)


def our_step(run: LanguageRun, tasks: list[Task], tokens: int) -> Callable[[], None]:
    run.sampler.chat.ends = set()
    state, step = run.learner.init(run.initial_params), 0

    def take() -> None:
        nonlocal state, step
        episodes = run.sampler.play(state.params, tasks, run.config.group_size, [step := step + 1])
        for episode in episodes:
            episode.score.total = len(episode.conversation.messages[-1].content)
        state = jax.block_until_ready(run.learner.update(state, episodes, 1, tokens)[0])

    return take
