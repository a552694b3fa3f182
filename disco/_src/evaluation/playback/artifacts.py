"""What `evaluate` keeps beside its scores: traces over each lifetime, and the final agent."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import jax

from disco._src.agents import rollout
from disco._src.agents.agent import network_for
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.settings import ONE_OR_MORE, Fraction
from disco._src.core.spaces import unless_discrete
from disco._src.envs.base import action_space_of
from disco._src.envs.host import HostEnvironment
from disco._src.evaluation.comparison import IDENTITIES, EvaluationJob, Record
from disco._src.evaluation.lifetimes.programs import tasks_of
from disco._src.evaluation.lifetimes.runs import AgentSnapshot
from disco._src.evaluation.playback.agent_file import (
    AgentDesign,
    StoredAgent,
    leaf_shapes,
    save_agent,
)
from disco._src.migrations.settings import naming_settings
from disco._src.runtime.devices import in_any_process, is_leader
from disco._src.runtime.progress import say
from disco._src.traces.recording import Recorder, RecordingSettings
from disco._src.traces.store import run_folder, write_traces
from disco._src.traces.trace import Origin

_COMPLETE = "complete"


class TraceSettings(RecordingSettings):
    ages: Annotated[tuple[Fraction, ...], ONE_OR_MORE] = (0.0, 0.25, 0.5, 0.75)
    """Fractions of training at which --save_traces records, rounded to twentieths. It records at
    the end too."""


class TraceWriter:
    """Saves one job's traces and agents. Names follow from the settings, so retries replace."""

    def __init__(
        self,
        job: EvaluationJob,
        about: Record,
        settings: TraceSettings,
        traces: Path | None,
        agents: Path | None,
    ):
        for folder in filter(None, (traces, agents)):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder} is a file, and traces and agents need a directory")
        self._job, self._traces, self._agents, env = job, traces, agents, job.env
        self.ages: Sequence[float] = settings.ages if traces else ()
        self._about, self._settings = naming_settings(about), settings.model_dump()
        self._num_tasks = len(jax.eval_shape(lambda: tasks_of(env, 0)))
        network = self._network = network_for(job.rule, job.agent, action_space_of(env))
        self._recorder = Recorder(env, network, job.rule.greedy, settings) if traces else None

    def has_kept(self, record: Record) -> bool:
        wanted = []
        about = self._about_with(record)
        for origin in (self._origin(record["seed"], number) for number in range(self._num_tasks)):
            wanted += [self._folder(origin, about) / _COMPLETE] if self._traces else []
            wanted += [self._agent_file(origin, about)] if self._agents else []
        return not in_any_process(is_leader() and not all(map(Path.exists, wanted)))

    def see(self, snapshot: AgentSnapshot) -> None:
        if not is_leader():
            return
        origin, params = self._origin(snapshot.seed, snapshot.task_number), snapshot.params
        if snapshot.task is not None:
            origin = dataclasses.replace(origin, task_digest=trees.digest(snapshot.task))
        about = self._about_with(self._job.notes)
        if not trees.all_finite(params):
            say(f"warning: {origin.name} is not finite at step {snapshot.steps:,}, and is not kept")
            return
        if self._recorder is not None:
            folder = self._folder(origin, about)
            named = origin.identified_by(about, self._settings)
            traces = self._recorder.record(
                params, snapshot.task, named, snapshot.steps, snapshot.seed, snapshot.statistics
            )
            write_traces(folder, traces, f"step{snapshot.steps:010d}")
            if snapshot.is_last:
                (folder / _COMPLETE).touch()
        if self._agents is not None and snapshot.is_last:
            self._agents.mkdir(parents=True, exist_ok=True)
            save_agent(self._agent_file(origin, about), self._agent(snapshot, origin))

    def _about_with(self, record: Record) -> Record:
        """With its identities, so that other code never replaces a run's files."""
        return self._about | {field: record[field] for field in IDENTITIES if record.get(field)}

    def _origin(self, seed: int, task_number: int) -> Origin:
        name = f"{self._job.rule_name} on {self._job.env_name}, seed {seed}"
        name += f", task {task_number}" if self._num_tasks > 1 else ""
        return Origin(name, self._job.env_name, seed, task_number)

    def _agent(self, snapshot: AgentSnapshot, origin: Origin) -> StoredAgent:
        job = self._job
        design = AgentDesign(
            network=job.agent.network,
            heads=self._network.heads,
            num_actions=self._network.space.policy_size,
            action_space=unless_discrete(self._network.space),
            observation=leaf_shapes(rollout.observation_shapes(job.env), 0),
            greedy=job.rule.greedy,
            origin=origin,
            training_step=snapshot.steps,
            optimizer=job.agent.optimizer,
            byte_bounds=job.env.byte_bounds if isinstance(job.env, HostEnvironment) else {},
        )
        return StoredAgent(design, snapshot.params, snapshot.statistics)

    def _folder(self, origin: Origin, about: Record) -> Path:
        assert self._traces is not None
        return self._traces / run_folder(origin.identified_by(about, self._settings))

    def _agent_file(self, origin: Origin, about: Record) -> Path:
        assert self._agents is not None
        return self._agents / f"{run_folder(origin.identified_by(about))}.npz"
