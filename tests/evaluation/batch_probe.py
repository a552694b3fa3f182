"""Run by test_batches.py on eight simulated devices. It prints the batches that were trained."""

import json
from unittest import mock

import jax
from test_batches import AGENT, RULES, SMALL

import disco
from disco._src.evaluation.lifetimes.training import Training
from disco._src.runs.rule_file import StoredRule
from disco._src.search.tuning.plan import TuningPlan, TuningSettings
from disco._src.search.tuning.tune import TuningRun

GOOD = RULES["good"]
born = []
advance = Training.advance


def counted(self, weights, specs, states, span, *rest):
    if span.start == 0:
        born.append([len(specs.init_key), sorted(x.id for x in specs.init_key.devices())])
    return advance(self, weights, specs, states, span, *rest)


def two_designs():
    other = StoredRule(GOOD.kind, GOOD.rule, GOOD.params, AGENT.updated({"rollout_length": 8}))
    result = disco.evaluate({"one": GOOD, "other": other}, "catch/3x3", seeds=3, **SMALL)
    return [[x["score"], *x["curve_returns"][:5]] for x in result.records]


def layout(total):
    evaluator = disco.Evaluator(disco.make_env("catch/3x3"), GOOD.rule, AGENT)
    programs, size = evaluator.laid_out(total)
    return size, programs.devices.count


found = {"scores_one_by_one": two_designs()}
with (
    mock.patch.object(jax, "default_backend", lambda: "gpu"),
    mock.patch.object(Training, "advance", counted),
):
    found["scores"] = two_designs()
    found["designs"] = born.copy()
    born.clear()
    [search] = disco.tune({"good": GOOD}, "catch/3x3", test_seeds=0, **SMALL).searches
    found["tuning"] = born
    found["distinct_trials"] = len({str(x.values) for x in search.counted})
    plan = TuningPlan({"good": GOOD}, "catch/3x3", None, 160, {}, TuningSettings(), {}, False)
    batches = TuningRun(plan).first_round().batches()
    found["planned"] = [[x.size, [d.id for d in x.programs.devices.members]] for x in batches]
    for call in batches[0].calls():
        call.program.cost(*call.arguments)
    found["layouts"] = [layout(total) for total in range(1, 27)]
print(json.dumps(found))
