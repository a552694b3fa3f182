"""`disco.Evaluator`: the executor of lifetimes, for one environment and from Python."""

from collections.abc import Mapping, Sequence

from disco._src.core.types import Tree
from disco._src.evaluation.lifetimes.executor import execute
from disco._src.evaluation.lifetimes.programs import Programs
from disco._src.evaluation.lifetimes.result import Result
from disco._src.evaluation.lifetimes.resuming import Store
from disco._src.evaluation.lifetimes.runs import Callback, Runs
from disco._src.evaluation.lifetimes.training import Algorithm
from disco._src.runtime.threads import Progress


class Evaluator(Programs):
    """Compiles once for an environment, a rule and an agent, and trains and scores fresh agents.

    New meta-parameters or `hyperparameters` compile nothing. On a CPU each core takes one lifetime
    after another, or four of many small ones. Otherwise they are batched, and spread over
    `devices`, by default all.
    """

    def run(
        self,
        rule_params: Tree,
        seeds: Sequence[int],
        steps: int,
        on_progress: Progress = lambda updates: None,
        callback: Callback | None = None,
        *,
        hyperparameters: Mapping[str, float] | None = None,
        checkpoints: Store | None = None,
    ) -> list[Result]:
        """Trains fresh agents for whole lifetimes, and scores their final policies.

        Args:
            rule_params: The rule's meta-parameters.
            seeds: Each has an agent on every one of the environment's evaluation tasks.
            steps: Environment steps of each lifetime, rounded up to whole rollouts.
            on_progress: Is told of the updates as they are made.
            callback: Is shown the agents along the way.
            hyperparameters: New values, as in `{"agent.learning_rate": 1e-3}`.
            checkpoints: Where `evaluate` and `discover` keep unfinished lifetimes.

        Returns:
            One result for each seed.
        """
        members = [(rule_params, hyperparameters)]
        return self.run_population(members, seeds, steps, on_progress, callback, checkpoints)[0]

    def run_population(
        self,
        members: Sequence[tuple[Tree, Mapping[str, float] | None]],
        seeds: Sequence[int],
        steps: int,
        on_progress: Progress = lambda updates: None,
        callback: Callback | None = None,
        checkpoints: Store | None = None,
    ) -> list[list[Result]]:
        """As `run` for each of `members`, which are pairs of meta-parameters and hyperparameters.

        All meet the same tasks and random numbers, in one compiled program.
        """
        if not len(members) or not len(seeds):
            return [[] for _ in members]
        algorithms = [Algorithm(params, dict(values or {})) for params, values in members]
        runs = Runs(self, algorithms, seeds, steps, callback, checkpoints)
        [(_, results)] = execute([runs], on_progress)
        return results
