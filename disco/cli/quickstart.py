"""Discovers a rule from random weights, then lets it train agents on games that it never met.

  python -m experiments.quickstart
  python -m experiments.quickstart --config.seed=1 --workdir=runs/second

It is meta_train followed by evaluate, beside the rule's untrained weights and the actor-critic.
Without --workdir it makes a new directory under runs/.
"""

import sys
import time

from absl import flags

from disco.cli import evaluate, meta_train
from disco.cli.command import Command, Overrides
from disco.cli.config import load_config
from disco.cli.progress import say
from disco.envs.loading import make_env
from disco.evaluation.comparison import Comparison
from disco.evaluation.evaluator import ScoringSettings
from disco.storage import workdir
from disco.storage.rule_file import load_rule

# Training steps. The generated tasks are small, and each seed trains an agent on every one.
ENVS = {"generated/test": 30_000, "gymnax/Catch-bsuite": 300_000, "gymnax/CartPole-v1": 300_000}
SEEDS = range(4)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    config = meta_train.MetaTrainConfig.from_dict(load_config(values.config, overrides))
    run = meta_train.Run(config)
    directory = workdir.prepare(
        values.workdir or time.strftime("runs/quickstart-%Y%m%d-%H%M%S"),
        workdir.DISCOVERY_FILES + workdir.EVALUATION_FILES,
        values.overwrite,
    )
    say(f"1/2 Discovering a rule from random weights, on {', '.join(config.envs)}.")
    run.train(directory)

    say(f"2/2 Training fresh agents with it, on {', '.join(ENVS)}.")
    contenders = {
        "discovered": evaluate.contender(load_rule(directory / workdir.RULE, allow_import=True)),
        "untrained": evaluate.contender(
            load_rule(directory / workdir.UNTRAINED_RULE, allow_import=True)
        ),
        "actor_critic": evaluate.contender(load_rule("actor_critic")),
    }
    envs = {name: (make_env(name), steps) for name, steps in ENVS.items()}
    comparison = Comparison(contenders, envs, SEEDS, ScoringSettings())
    evaluate.compare(comparison, directory, workdir.read_metrics(directory))


main = Command(__doc__, meta_train.define_flags, meta_train.CONFIG_TYPES, _run)

if __name__ == "__main__":
    sys.exit(main())
