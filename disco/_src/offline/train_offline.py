"""Trains a new agent from stored traces alone, saves it and scores it."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from disco._src.core.byte_bounds import as_pixels
from disco._src.core.errors import InputError, check_known
from disco._src.core.settings import Size
from disco._src.core.types import Rollout
from disco._src.evaluation.lifetimes.programs import ScoringSettings
from disco._src.evaluation.playback import play
from disco._src.evaluation.playback.agent_file import (
    AgentDesign,
    StoredAgent,
    leaf_shapes,
    save_agent,
)
from disco._src.evaluation.summary.scores import number
from disco._src.offline.rules import METHODS
from disco._src.offline.training import Dataset, OfflineSettings, OfflineTraining
from disco._src.runtime.progress import progress_bar, say
from disco._src.traces.selection import Selection
from disco._src.traces.trace import Trace, layout, space_of


class OfflineConfig(OfflineSettings, ScoringSettings):
    episodes: Size = 1000
    """Whole episodes that the new agent is scored on."""
    rule: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The method's own hyperparameters. Only awr has any, and they follow."""


def train_offline(
    traces: Selection,
    method: str,
    output: Path,
    config: OfflineConfig,
    env: str | None,
    allow_import: bool,
) -> Iterator[str]:
    """Yields a line on the traces, and then one on the agent's score."""
    check_known("method", [method], METHODS)
    rule = METHODS[method](METHODS[method].settings_type.from_dict(config.rule, "rule."))
    first, data, mean_return = _survey(traces, method)
    num_actions = space_of(data.example).policy_size
    design = AgentDesign(
        network=config.network,
        heads=dict(rule.heads(num_actions)),
        num_actions=num_actions,
        action_space=data.example.action_space,
        observation=leaf_shapes(data.example.observation, 2),
        byte_bounds=as_pixels(data.example.observation),
        greedy=False,
        origin=play.derived(first.origin, f"{method} of {first.origin.name}"),
        training_step=0,
    )
    try:
        task = play.find_task(design, env, allow_import)
    except InputError as error:
        if env:  # Learning needs no environment, so only one that was asked for must be there.
            raise
        task = None
        say(f"The agent will not be scored: {error}")
    output.parent.mkdir(parents=True, exist_ok=True)

    count, steps = sum(data.lengths.values()), sum(k * n for k, n in data.lengths.items())
    yield f"{count:,} episodes of {steps:,} steps, with a mean return of {number(mean_return)}"
    with progress_bar(config.updates, "Learning") as bar:
        agent = StoredAgent(design, OfflineTraining(rule, data, config).run(bar.update))
    save_agent(output, agent)
    say(f"Saved {output}")
    if task is not None:
        yield play.score(agent, task, config, config.seed)


def _survey(selection: Selection, method: str) -> tuple[Trace, Dataset, float]:
    """One pass that checks the traces. It gives the first, and their mean return too."""
    first, lengths, total = None, collections.Counter[int](), 0.0
    for trace in selection.read():
        if trace.rollout is None:
            raise InputError(f"{trace.origin.name} is only text; a network learns from arrays")
        if trace.origin.task_digest and not trace.origin.env:
            raise InputError(f"{trace.origin.name} is a language model's; train_lm learns from it")
        if method == "distillation" and not trace.origin.knows_policy:
            raise InputError(f"{trace.origin.name} has no behaviour probabilities to distil")
        first = first or trace
        if _kind(trace) != _kind(first):
            raise InputError(
                f"'{first.origin.name}' and '{trace.origin.name}' are different tasks; "
                "give the directory of one"
            )
        lengths[len(trace.rollout.action)] += 1
        total += trace.reward or 0
    if first is None or first.rollout is None:
        raise InputError("no trace is left to learn from")

    def episodes(rng: np.random.Generator) -> Iterator[Rollout]:
        return (trace.rollout for trace in selection.read(rng) if trace.rollout is not None)

    return first, Dataset(episodes, first.rollout, lengths), total / lengths.total()


def _kind(trace: Trace) -> object:
    return trace.origin.env, trace.origin.task_digest, layout(trace.rollout)
