"""The page that plays groups of rollouts: which traces it holds, and as what data."""

import base64
import collections
import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import jinja2

from disco._src.core.errors import InputError
from disco._src.traces.trace import Origin, Trace
from disco._src.traces.viewer import data as viewer_data
from disco._src.traces.viewer.rewards import GroupRewards
from disco._src.traces.viewer.tasks import TaskKey, group_key, later_questions, task_key

MAX_PAGE_BYTES = 2**27
_MAX_ROLLOUTS = 64  # Shown of one group.
_TITLE_LETTERS = 200  # Of the question by which a group is listed.
# Unless the user gives a number, a family of tasks gets this many groups at a training step, and
# no more than one once that step has this many bytes.
_DEFAULT_GROUPS, _BYTES_PER_STEP = 16, 2**20


class _Group:
    def __init__(self, first: Trace, key: TaskKey):
        self.family = first.family
        self.first_key = key
        self.num_bytes = 0
        self._name = first.group
        self._question = [first.task, *later_questions(first)][-1]
        self._rollouts: list[dict[str, Any]] = []
        self._prompts: list[dict[str, str]] = []
        self._keys: list[TaskKey] = []
        self._rewards = GroupRewards()

    def add(self, trace: Trace) -> int:
        """The bytes that it adds to the page."""
        self._rewards.add(trace)
        if len(self._rollouts) == _MAX_ROLLOUTS:
            return 0
        rollout = viewer_data.rollout_data(trace)
        prompt = viewer_data.prompt_data(trace)
        added = len(json.dumps([rollout, {} if prompt in self._prompts else prompt]))
        self._rollouts.append(rollout)
        self._prompts.append(prompt)
        self._keys.append(task_key(trace, prompt))
        self.num_bytes += added
        return added

    def data(self) -> dict[str, Any]:
        """Each different prompt is held once, and a rollout has its prompt's index."""
        prompts = [x for i, x in enumerate(self._prompts) if x not in self._prompts[:i]]
        about, rewards = self._rewards.data()
        rollouts = [
            rollout | reward | {"prompt": prompts.index(prompt)}
            for rollout, prompt, reward in zip(self._rollouts, self._prompts, rewards, strict=False)
        ]
        asked_alike = len({key.later for key in self._keys}) == 1
        return about | {
            "name": self._name,
            "family": self.family,
            "title": (self._question if asked_alike else prompts[0]["task"])[:_TITLE_LETTERS],
            "key": group_key(self._keys)._asdict(),
            "asked_alike": asked_alike,
            "prompts": prompts,
            "rollouts": rollouts,
        }


class _TrainingStep:
    """The groups that are shown of one run at one training step, and counts over all of them."""

    def __init__(self, max_groups: int | None, first: "_TrainingStep | None"):
        self._max_groups = max_groups or _DEFAULT_GROUPS
        self._max_bytes = math.inf if max_groups else _BYTES_PER_STEP
        self._first = first or self
        self._groups: dict[str, _Group] = {}
        self._names: set[str] = set()
        self._shown = collections.Counter[str]()  # Groups, by family.
        self._keys = collections.Counter[TaskKey]()  # Groups, by their first episode's task.
        self._episodes = self._rewarded = self._num_bytes = 0
        self._total_reward = Fraction()  # A float could overflow.

    def add(self, trace: Trace) -> int:
        """The bytes that it adds to the page."""
        self._episodes += 1
        if trace.reward is not None and math.isfinite(trace.reward):
            self._rewarded += 1
            self._total_reward += Fraction(trace.reward)
        before = self._num_bytes
        if trace.group not in self._names:
            self._names.add(trace.group)
            key = task_key(trace, viewer_data.prompt_data(trace))
            if self._has_room(trace.family) or self._make_room(trace.family, key):
                self._groups[trace.group] = _Group(trace, key)
                self._shown[trace.family] += 1
                self._keys[key] += 1
        if group := self._groups.get(trace.group):
            self._num_bytes += group.add(trace)
        return self._num_bytes - before

    def _has_room(self, family: str) -> bool:
        shown = self._shown[family]
        return not shown or (shown < self._max_groups and self._num_bytes <= self._max_bytes)

    def _make_room(self, family: str, key: TaskKey) -> bool:
        """A task that the run's first step shows displaces another, so that it can be followed."""
        followed = self._first._keys
        if not followed[key] or self._keys[key]:
            return False
        for name, group in reversed(self._groups.items()):
            is_spare = not followed[group.first_key] or self._keys[group.first_key] > 1
            if group.family == family and is_spare:
                self._num_bytes -= self._groups.pop(name).num_bytes
                self._shown[family] -= 1
                self._keys[group.first_key] -= 1
                return True
        return False

    def data(self, step: int) -> dict[str, Any]:
        groups = sorted(self._groups.values(), key=lambda group: group.family)
        return {
            "step": step,
            "episodes": self._episodes,
            "mean": float(self._total_reward / self._rewarded) if self._rewarded else None,
            "groups": [group.data() for group in groups],
            "num_groups": len(self._names),
        }


@dataclasses.dataclass
class _Run:
    origin: Origin
    steps: dict[int, _TrainingStep] = dataclasses.field(default_factory=dict)


def gather(traces: Iterable[Trace], max_groups: int | None) -> list[dict[str, Any]]:
    """The page's data for each run. Of each step it keeps some groups, and counts all."""
    runs: dict[tuple[str, str], _Run] = {}  # By name and digest, which is all that an export keeps.
    page_bytes = 0
    for trace in traces:
        steps = runs.setdefault((trace.origin.name, trace.origin.digest), _Run(trace.origin)).steps
        if trace.training_step not in steps:
            steps[trace.training_step] = _TrainingStep(max_groups, next(iter(steps.values()), None))
        page_bytes += steps[trace.training_step].add(trace)
        if page_bytes > MAX_PAGE_BYTES:
            raise InputError(
                f"the page would pass its limit of {MAX_PAGE_BYTES >> 20} MiB; "
                "give the directories of fewer runs, or lower --groups"
            )
    if not runs:
        raise InputError("no trace could be read")
    names = collections.Counter(name for name, _ in runs)
    return [
        {
            "name": f"{name} ({digest})" if digest and names[name] > 1 else name,
            "steps": [run.steps[step].data(step) for step in sorted(run.steps)],
            "shared_starts": run.origin.shared_starts,
        }
        for (name, digest), run in runs.items()
    ]


def render(runs: list[dict[str, Any]]) -> str:
    """The script reads the data as JSON, and writes every string into the page as text."""
    page, style, script = (
        Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".html", ".css", ".js")
    )
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    template = environment.from_string(page)
    return template.render(runs=runs, style=style, script=script, script_hash=script_hash)
