"""What the executor is asked to do: lifetimes whose results come together."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from disco._src.agents.lifetime import CURVE_POINTS, curve_edges
from disco._src.core import trees
from disco._src.core.types import Tree
from disco._src.envs.bsuite.game import Setting
from disco._src.envs.host import Statistics
from disco._src.evaluation.lifetimes.programs import Programs
from disco._src.evaluation.lifetimes.resuming import Schedule, Store
from disco._src.evaluation.lifetimes.training import Algorithm


class AgentSnapshot(NamedTuple):
    """One agent at one point of its life. The arrays are on the host."""

    seed: int
    task_number: int
    task: Tree
    params: Tree
    steps: int
    is_last: bool
    statistics: Statistics = ()  # Those of a host environment's wrappers, which the policy needs.


class Callback(Protocol):
    ages: Sequence[float]  # Shares of a life, rounded to the curve's points. Its end is seen too.

    def see(self, moment: AgentSnapshot) -> None: ...


class Runs(NamedTuple):
    """Each algorithm on each seed, with a lifetime on each task. Their results come together."""

    programs: Programs
    algorithms: Sequence[Algorithm]
    seeds: Sequence[int]
    steps: int  # Of each lifetime. With a `setting`, the most that its episodes can take.
    callback: Callback | None = None
    store: Store | None = None
    small_batch: int | None = None  # Where they are a part of more runs, that of the whole.
    setting: Setting | None = None  # Of the programs' game, if that is one of bsuite's.

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the lifetimes. A row is a place in this, flattened."""
        return len(self.algorithms), self.programs.num_tasks, len(self.seeds)

    @property
    def num_lifetimes(self) -> int:
        return math.prod(self.shape)

    @property
    def schedule(self) -> Schedule:
        lifetime = self.programs.lifetime(self.steps)
        ages = () if self.callback is None else (*self.callback.ages, 1)
        shown = {round(age * CURVE_POINTS) for age in ages}
        edges = enumerate(curve_edges(lifetime).tolist())
        watched = frozenset(edge for point, edge in edges if point in shown)
        return Schedule(lifetime, watched, self.programs.training.rollouts_per_call)

    def updates(self, done: int) -> int:
        """A lifetime's share of `Programs.num_updates`, when it has come so far."""
        programs = self.programs
        whole = programs.num_rollouts(self.steps) * programs.agent.settings.updates_per_rollout
        return whole * done // max(programs.lifetime(self.steps), 1)

    @property
    def digest(self) -> str:
        """With a row, it names a lifetime's checkpoint."""
        return trees.digest((self.algorithms, self.seeds, self.steps))
