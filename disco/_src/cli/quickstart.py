"""Discovers a rule from random meta-parameters, then trains agents with it on held-out tasks.

  python -m experiments.quickstart
  python -m experiments.quickstart --config.seed=1 --workdir=runs/second

It is meta_train, then an evolution on whole lifetimes if the rule has weights for that, and
then evaluate, beside the untrained rule and the actor-critic.
Without --workdir it makes a new directory under runs/.
"""

import time

from disco._src.cli import evaluate, meta_train
from disco._src.cli.command import Command
from disco._src.cli.flags import RUN_OPTIONS
from disco._src.core.paths import user_path
from disco._src.meta.run.quickstart import LifetimeStage, discover_and_compare
from disco._src.runtime import allocator

# Such short lifetimes need a higher learning rate than the meta-gradient's agents have.
LIFETIME_STAGE = LifetimeStage({"graded/train": 8192}, 2_000_000, {"learning_rate": 8e-3})
# Training steps. Each seed trains an agent on every one of the generated tasks.
ENVS = {
    "graded/test": 8192,
    "gymnax/PointRobot-misc:discretize=3": 30_000,
    "gymnax/Snake-misc": 30_000,
}
SEEDS = range(4)


def _run(flags: meta_train.DiscoveryFlags) -> None:
    allocator.choose_arenas(shared=False)  # Its meta-gradient is small, and lifetimes follow.
    directory = user_path(flags.workdir or time.strftime("runs/quickstart-%Y%m%d-%H%M%S"))
    run, options = meta_train.prepare(flags), flags.pick(*RUN_OPTIONS)
    result = discover_and_compare(run, LIFETIME_STAGE, directory, ENVS, len(SEEDS), **options)
    evaluate.show(result, directory)


main = Command(__doc__, meta_train.DiscoveryFlags, meta_train.CONFIG_TYPES, _run)
