"""Lets equal runs on the games that it knows share programs, which each would trace again."""

import disco
from disco._src.envs.catch import Catch
from disco._src.evaluation.lifetimes import training

_MADE = {}


def _identity(name, env):
    if type(env) is Catch or type(env).__qualname__ == "ThreeTasks":
        return name, type(env), vars(env)
    return name if name.startswith("generated/") else None


def _shared(made, rule, envs, *settings):
    """The first that was like `made`, which is built anyway for its checks and warnings."""
    kind = type(rule)  # A file's classes are new each time that it is loaded.
    known = kind.__module__.startswith("disco._src.rules") or kind.__qualname__ == "Reinforce"
    games = [_identity(name, env) for name, env in envs.items()]
    if not known or None in games:
        return made
    key = repr((type(made), kind.__qualname__, rule.settings, games, settings))
    return _MADE.setdefault(key, made)


def discovery(rule, envs, agent, config):
    used = {name: getattr(config, name) for name in disco.DiscoverySettings.model_fields}
    if config.meta_optimizer.final_rate_share == 1:
        del used["meta_steps"]
    return _shared(disco.Discovery(rule, envs, agent, config), rule, envs, agent, used)


def evaluator(env, rule, agent, scoring):
    made = disco.Evaluator(env, rule, agent, scoring)
    return _shared(made, rule, {"": env}, agent, scoring, training._STEPS_PER_CALL)
