"""Scores a saved agent on an environment, and records its episodes."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.agents import rollout
from disco._src.core.errors import InputError
from disco._src.core.settings import Count, Size
from disco._src.core.spaces import Box
from disco._src.core.trees import digest
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import AnyEnvironment, action_space_of
from disco._src.envs.host import HostEnvironment, Statistics, handle_with
from disco._src.envs.loading import make_env
from disco._src.envs.names import split_options
from disco._src.evaluation.lifetimes.programs import ScoringSettings, tasks_of
from disco._src.evaluation.lifetimes.scoring import Score, score_episodes
from disco._src.evaluation.playback import agent_file, films
from disco._src.evaluation.playback.agent_file import AgentDesign, StoredAgent
from disco._src.evaluation.summary.scores import number
from disco._src.migrations.spaces import once_acted_in
from disco._src.runtime.compilation import Compiled
from disco._src.runtime.progress import say
from disco._src.traces.recording import Recorder, RecordingSettings
from disco._src.traces.store import run_folder, write_traces
from disco._src.traces.trace import Origin


class PlayConfig(ScoringSettings):
    episodes: Size = 1000
    """Whole episodes that the agent is scored on."""
    seed: Count = 0
    """Decides the starts and the actions."""
    video_steps: Size = 1000
    """--video ends with its episode, or after so many steps."""
    traces: RecordingSettings = RecordingSettings()


class Task(NamedTuple):
    env_name: str
    env: AnyEnvironment
    task: Tree


def play(
    source: str,
    config: PlayConfig,
    env: str | None,
    save_traces: Path | None,
    allow_import: bool,
    video: Path | None = None,
) -> str:
    """Returns the score, as a line of text."""
    agent = agent_file.load_agent(source, allow_import)
    design = agent.design
    if config.deterministic:  # For the film and the traces too.
        design = design.model_copy(update={"greedy": True})
        agent = dataclasses.replace(agent, design=design)
    where = find_task(design, env, allow_import, agent.statistics)
    if video is not None:
        frames = films.film(where.env, where.task, agent, config.seed, config.video_steps)
        count = films.save(video, frames, where.env.frames_per_second)
        say(f"Saved {count:,} frames in {video}")
    if save_traces is not None:
        origin = derived(design.origin, f"{source} on {where.env_name}")
        origin = dataclasses.replace(origin, env=where.env_name)
        asked = [config.seed, config.traces.model_dump(), *["deterministic"] * config.deterministic]
        origin = origin.identified_by(digest((agent.params, agent.statistics)), *asked)
        recorder = Recorder(where.env, agent.network, design.greedy, config.traces)
        traces = recorder.record(
            agent.params, where.task, origin, design.training_step, config.seed, agent.statistics
        )
        count = write_traces(folder := save_traces / run_folder(origin), traces, "played")
        say(f"Saved {count:,} episodes in {folder}")
    return score(agent, where, config, config.seed)


def find_task(
    design: AgentDesign, asked: str | None, allow_import: bool, statistics: Statistics = ()
) -> Task:
    origin = design.origin
    if (name := asked or origin.env) is None:
        raise InputError("the agent names no environment; give --env")
    if ":" in split_options(name)[0] and not (asked or allow_import):
        raise InputError(f"it needs the code {name!r}; if you trust that, pass --allow_import")
    env = make_env(name)
    if isinstance(design.space, Box) and once_acted_in(design.space, env):
        env.action_space = design.space
    offered = action_space_of(env), agent_file.leaf_shapes(rollout.observation_shapes(env), 0)
    if offered != (design.space, design.observation):
        raise InputError(
            f"{name} has {offered[0]} and observations {offered[1]}, and the agent "
            f"needs {design.action_space or design.num_actions} and {design.observation}"
            + agent_file.layout_advice(offered[1], design.observation)
        )
    if isinstance(env, HostEnvironment):
        env.suit(statistics, design.byte_bounds)
    elif any(statistics):
        raise InputError(
            f"the agent saw observations through running statistics, which {name} lacks"
        )
    tasks = tasks_of(env, origin.seed)
    return Task(name, env, jax.tree.map(jnp.asarray, tasks[origin.task_number % len(tasks)]))


def derived(origin: Origin, name: str) -> Origin:
    """For another agent on the same task."""
    return Origin(name, origin.env, origin.seed, origin.task_number, origin.task_digest)


def score(agent: StoredAgent, where: Task, settings: ScoringSettings, seed: int) -> str:
    def run(params: Tree, key: Key, handle: Array | None) -> Score:
        sizes = settings.episodes, settings.max_episode_steps
        policy, memory = StoredAgent(agent.design, params).policy, agent.initial_memory(sizes[0])
        greedy = agent.design.greedy or settings.deterministic
        return score_episodes(where.env, where.task, policy, memory, *sizes, key, greedy, handle)

    handle = handle_with(where.env, agent.statistics)
    mean_return, unfinished = Compiled(run, "scoring")(agent.params, jax.random.key(seed), handle)
    where.env.raise_if_failed()
    cut = f", {unfinished} of them unfinished" if unfinished else ""
    shown = number(float(mean_return)) or "nan"
    return f"score on {where.env_name}: {shown} over {settings.episodes:,} episodes{cut}"
