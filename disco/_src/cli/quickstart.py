"""Discovers a rule from random meta-parameters, then trains agents with it on well-known games.

  python -m experiments.quickstart
  python -m experiments.quickstart --config.seed=1 --workdir=runs/second

It is meta_train, then an evolution on whole lifetimes if the rule has weights for that, and
then evaluate, beside PPO and the untrained rule.
Without --workdir it makes a new directory under runs/.
"""

import time

from disco._src.cli import meta_train
from disco._src.cli.command import Command
from disco._src.cli.flags import RUN_OPTIONS
from disco._src.core.paths import user_path
from disco._src.meta.run.quickstart import discover_and_compare
from disco._src.runs import workdir
from disco._src.runtime import allocator
from disco._src.runtime.devices import is_leader
from disco._src.runtime.progress import say

# A tenth of the evolution in configs/laptop.py.
EVOLUTION = {"meta_steps": 20, "population.size": 8}
ENVS = {  # With their training steps.
    "gymnax/CartPole-v1": 20_000,
    "gymnax/Acrobot-v1": 30_000,
    "gymnax/Breakout-MinAtar": 50_000,
    "gymnax/SpaceInvaders-MinAtar": 50_000,
}
SEEDS = range(4)


def _run(flags: meta_train.DiscoveryFlags) -> None:
    allocator.choose_arenas(shared=False)  # Its meta-gradient is small, and lifetimes follow.
    directory = user_path(flags.workdir or time.strftime("runs/quickstart-%Y%m%d-%H%M%S"))
    run, options = meta_train.prepare(flags), flags.pick(*RUN_OPTIONS)
    result = discover_and_compare(run, EVOLUTION, directory, ENVS, len(SEEDS), **options)
    if is_leader():
        from disco._src.evaluation.summary.quickstart import short_table  # --help need not wait.

        print(short_table(result.records))
    say(f"Saved {directory / workdir.RESULTS} and {directory / workdir.PLOT}")


main = Command(__doc__, meta_train.DiscoveryFlags, meta_train.CONFIG_TYPES, _run)
