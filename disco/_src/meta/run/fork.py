"""A discovery that starts from another's checkpoint.

The new work directory is given that checkpoint and the history before it, and is then resumed.
"""

import dataclasses
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from disco._src.core.errors import InputError
from disco._src.core.paths import shortest, user_path
from disco._src.core.settings import differences, merge
from disco._src.core.trees import named_leaves
from disco._src.core.types import Tree
from disco._src.meta.discovery import Discovery, SavedState, living
from disco._src.meta.run.config import MetaTrainConfig
from disco._src.runs import rule_file, workdir
from disco._src.runs.checkpoints import Checkpoint, Checkpoints, kept_steps
from disco._src.runs.config import Config, Overrides, PathLike
from disco._src.runs.metrics_log import MetricsLog, mean_validation_score, read_metrics
from disco._src.runs.rule_file import StoredRule, save_rule
from disco._src.runtime.devices import is_leader, wait_for_all_processes
from disco._src.runtime.progress import say
from disco._src.storage import archives
from disco._src.storage.rows import Rows

_ADVICE = (
    "A fork keeps the shapes of the rule, its optimiser and the agents; to go on from the rule "
    "alone, give it as --config.init_rule"
)


def with_fork(config: Config, overrides: Overrides, fork: PathLike) -> tuple[Config, Overrides]:
    """What `--fork` stands for: the key `fork`, and by default the config of that run."""
    path = user_path(fork)
    if config is None:
        config = (path.parents[1] if _is_checkpoint(path) else path) / workdir.CONFIG
        if not config.is_file():
            raise InputError(f"there is no discovery to fork at {fork}: {config} does not exist")
    return config, {**(overrides or {}), "fork": path}  # As text, it would be read as a flag's.


class Fork:
    """The checkpoint that `given` names. For a whole run, that is its newest.

    A `resumed` run that has begun keeps the one that it took then, and no longer reads it.
    """

    def __init__(self, given: str, resumed: Path | None):
        path = user_path(given)
        begun = _begun_from(resumed)
        if resumed and begun and path.resolve() in (begun.resolve(), begun.resolve().parents[1]):
            self.path = begun
            self.provenance = _first_rule(resumed)[0]["init_rule"]
            return
        self.path = shortest(_checkpoint_at(path))
        provenance = _first_rule(self.run)[0]
        self.provenance = {"name": str(self.path), **provenance, "meta_steps": self.step}

    @property
    def run(self) -> Path:
        return self.path.parents[1]

    @property
    def step(self) -> int:
        return int(self.path.name)

    def read(self, discovery: Discovery, envs: Sequence[str], seed: int) -> SavedState:
        """The checkpoint, as one of `discovery`. An environment is known by its name.

        Agents that it lacks are born in the first meta-step, and those too many are left out.
        """
        checkpoint = Checkpoint(self.path)
        shapes = discovery.saved(discovery.state_shapes())
        earlier = list(self.provenance["training_envs"])
        places = {name: earlier.index(name) for name in envs if name in earlier}

        def shared(field: str, has_them: Callable[[Tree, int], bool]) -> dict[int, Tree]:
            """This run's shapes for the environments that both have, by their places there."""
            own = dict(zip(envs, getattr(shapes, field), strict=True))
            return {i: own[name] for name, i in places.items() if has_them(own[name], i)}

        members = shared(
            "members", lambda own, i: own.count and checkpoint.has_rows(f"members.{i}")
        )
        regrets = shared(
            "regrets", lambda own, i: own and f"regrets.{i}.regret" in checkpoint.layout
        )
        unwanted = [f"members.{i}." for i in range(len(earlier)) if i not in members]
        unwanted += [f"regrets.{i}." for i in range(len(earlier)) if i not in regrets]
        wanted = shapes._replace(members=members, regrets=regrets)
        found = checkpoint.restore(wanted, tuple(unwanted), _ADVICE)

        # All is read now, since a run that is going on removes its old checkpoints.
        agents = {place: _in_memory(living(rows)) for place, rows in found.members.items()}
        fresh = discovery.init(jax.random.key(seed))
        unborn = [dataclasses.replace(rows, numbers=[]) for rows in shapes.members]

        def in_our_order(taken: Mapping[int, Tree], others: Sequence[Tree]) -> tuple[Tree, ...]:
            pairs = zip(envs, others, strict=True)
            return tuple(taken.get(places.get(name, -1), other) for name, other in pairs)

        return found._replace(
            key_data=fresh.key_data,
            members=in_our_order(agents, unborn),
            regrets=in_our_order(found.regrets, fresh.regrets),
        )

    def write(
        self,
        directory: Path,
        saved: SavedState,
        config: MetaTrainConfig,
        stored: Callable[[Tree, int], StoredRule],
    ) -> None:
        """Fills the new `directory`. The checkpoint comes last, since it marks the fork as made."""
        say(f"Forking {self.run} at meta-step {self.step}.")
        if is_leader():
            self._copy_history(directory, config)
            arrays = _first_rule(self.run)[1]
            own = {name: arrays[f"params/{name}"] for name in named_leaves(saved.rule_params)}
            untrained = archives.fit_params(saved.rule_params, own, "rule")
            save_rule(directory / workdir.UNTRAINED_RULE, stored(untrained, 0))
        wait_for_all_processes()
        with Checkpoints(directory, saved) as checkpoints:
            checkpoints.save(self.step, saved)
        wait_for_all_processes()

    def _copy_history(self, directory: Path, config: MetaTrainConfig) -> None:
        rows = [row for row in read_metrics(self.run) if row["step"] <= self.step]
        if not self._validates_as(config):  # Its scores could not be compared with those to come.
            rows = [{k: x for k, x in r.items() if not k.startswith("validation_")} for r in rows]
        MetricsLog(directory, rows).sync()
        for name in (workdir.rule_at(row["step"]) for row in rows):
            if (self.run / name).is_file():
                (directory / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self.run / name, directory / name)
        best = max(rows, key=mean_validation_score, default={"step": 0})["step"]
        if best and (kept := directory / workdir.rule_at(best)).is_file():
            shutil.copyfile(kept, directory / workdir.BEST_RULE)

    def _validates_as(self, config: MetaTrainConfig) -> bool:
        there = merge(config.defaults(), workdir.read_config(self.run / workdir.CONFIG))
        here = config.model_dump()
        measure = ("validation", "evaluation_agent")
        there, here = ({key: x[key] for key in measure} for x in (there, here))
        return not differences(there, here, {"validation.every", "validation.keep_checkpoints"})


def _in_memory(rows: Rows) -> Rows:
    return dataclasses.replace(rows, get={x: rows.get(x) for x in rows.numbers}.__getitem__)


def _is_checkpoint(path: Path) -> bool:
    return path.name.isdecimal() and path.parent.name == workdir.CHECKPOINTS


def _checkpoint_at(path: Path) -> Path:
    run = path.parents[1] if _is_checkpoint(path) else path
    if not (run / workdir.UNTRAINED_RULE).is_file():
        raise InputError(f"there is no discovery to fork at {path}")
    if not (steps := kept_steps(run)):
        inner = sorted(str(x.parent) for x in run.glob(f"*/{workdir.CHECKPOINTS}"))
        raise InputError(
            f"{run} has no checkpoint to fork" + f"; try {', '.join(inner)}" * bool(inner)
        )
    step = int(path.name) if _is_checkpoint(path) else steps[-1]
    if step not in steps:
        raise InputError(
            f"{run} has kept no checkpoint at meta-step {step}, only at "
            f"{', '.join(map(str, steps))}; validation.keep_checkpoints keeps every validation's"
        )
    return run / workdir.CHECKPOINTS / str(step)


def _begun_from(directory: Path | None) -> Path | None:
    if directory is None or not (directory / workdir.CONFIG).is_file():
        return None
    is_made = kept_steps(directory) or (directory / workdir.RULE).is_file()
    source = workdir.read_config(directory / workdir.CONFIG).get("fork")
    return Path(source) if is_made and source else None


def _first_rule(run: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The provenance and the arrays of a run's untrained rule. No code of its is imported."""
    path = run / workdir.UNTRAINED_RULE
    metadata, arrays = archives.read(path, rule_file.FORMAT, rule_file.FORMAT_VERSION)
    return metadata["provenance"], arrays
