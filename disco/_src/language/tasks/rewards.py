"""A user's reward functions, as TRL, verl or the shell calls them, and their weighted sum."""

import copy
import dataclasses
import inspect
import math
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from disco._src.core.conversation import Conversation, Message
from disco._src.core.errors import InputError, describe
from disco._src.language.tasks.awaiting import gathered
from disco._src.language.tasks.session import Session
from disco._src.traces.chats.chat import to_chat
from disco._src.traces.trace import Origin, Trace

_LARGEST = 1e15  # A group's variance must fit in a float32.
_BATCH_INPUTS = ("prompts", "completions", "completion_ids", "environments")
_HELPERS = ("trainer_state", "log_metric", "log_extra")
_VERL_INPUTS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclasses.dataclass
class Score:
    """Of one episode."""

    total: float | None = None  # None if it is left out.
    parts: dict[str, float | None] = dataclasses.field(default_factory=dict)  # Unweighted, by name.
    fault: str = ""  # The exception that left it out, if one did.


class Progress(NamedTuple):
    step: int = 0
    steps: int = 0


class RewardFunction:
    """Its parameters' names say how it is called."""

    def __init__(self, name: str, function: Callable[..., Any], weight: float):
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"the reward {name} is not a function")
        self.name = name
        self.function = function
        self.weight = weight
        parameters = inspect.signature(function).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        self._named = [x.name for x in named]
        self._required = [x.name for x in named if x.default is x.empty]
        self._takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
        self._is_verls = "solution_str" in self._named
        is_known = self._is_verls or bool({*_BATCH_INPUTS} & {*self._named})
        self.reads_files = not is_known and _takes_three(function)

    def check_takes(self, columns: Collection[str], tasks: str) -> None:
        columns = [name for name in columns if name != "prompt"]  # It comes as `prompts`.
        given = _VERL_INPUTS if self._is_verls else (*_BATCH_INPUTS, *_HELPERS, *columns)
        if not self.reads_files and (missing := [x for x in self._required if x not in given]):
            raise InputError(
                f"the reward {self.name} needs {', '.join(missing)}, and {tasks} gives it "
                f"{', '.join(['prompts', 'completions', *columns])}; write it as "
                f"def {self.name}(completions, COLUMN, **kwargs)"
            )

    def results(self, sessions: Sequence[Session], helpers: Mapping[str, Any]) -> list[Any]:
        """For each session, what it gave or what it raised."""
        if self.reads_files or self._is_verls:
            return gathered([self._try(*self._inputs_of_one(x)) for x in sessions])
        [given] = gathered([self._try((), _batch_inputs(sessions) | dict(helpers))])
        if not isinstance(given, Exception):
            return self._listed(given, len(sessions))
        # Each episode is tried alone, so that one bad answer does not cost the batch.
        alone = gathered([self._try((), _batch_inputs([x]) | dict(helpers)) for x in sessions])
        return [x if isinstance(x, Exception) else self._listed(x, 1)[0] for x in alone]

    def _inputs_of_one(self, session: Session) -> tuple[tuple[Any, ...], dict[str, Any]]:
        row = copy.deepcopy(dict(session.task.columns))
        if self.reads_files:
            return (row, session.answer, session.environment.texts()), {}  # type: ignore[attr-defined]
        truth = (row.get("reward_model") or row).get("ground_truth", row.get("answer"))
        text = _messages(session.messages[session.prompt_length :])[-1:]
        words = "".join(message["content"] for message in text)
        inputs = row.get("data_source"), words, truth, row.get("extra_info")
        return (), dict(zip(_VERL_INPUTS, inputs, strict=True))

    def _try(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        taken = {key: x for key, x in named.items() if self._takes_any or key in self._named}
        try:
            return self.function(*given, **taken)
        except Exception as error:
            return error

    def _listed(self, given: Any, count: int) -> list[Any]:
        if given is None:
            return [None] * count
        if isinstance(given, Mapping):  # Of lists.
            lists = [self._listed(x, count) for x in given.values()]
            return [dict(zip(given, row, strict=True)) for row in zip(*lists, strict=True)]
        given = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(given, list | tuple) or len(given) != count:
            raise InputError(
                f"the reward {self.name} gave {given!r:.40} for {count} completions; return a list "
                "with a number or None for each"
            )
        return list(given)


class Rewards:
    """As in TRL, None or NaN means that a function does not apply to an episode.

    An episode is left out if none applies, or if any raises an exception.
    """

    def __init__(self, functions: Sequence[tuple[str, Any]] = (), weights: Sequence[float] = ()):
        """`functions` follow their import paths."""
        names = [
            getattr(x, "__name__", path.rpartition(":")[2]).strip("<>") for path, x in functions
        ]
        self.functions = [
            RewardFunction(name + f"_{number + 1}" * (names.count(name) > 1), function, weight)
            for number, (name, (_, function), weight) in enumerate(
                zip(names, functions, weights or [1.0] * len(names), strict=True)
            )
        ]

    def score(self, sessions: Sequence[Session], progress: Progress) -> list[Score]:
        logged: dict[str, float] = {}
        helpers = {
            "trainer_state": types.SimpleNamespace(
                global_step=progress.step, max_steps=progress.steps
            ),
            "log_metric": lambda name, value: logged.update({name: float(value)}),
            "log_extra": lambda *_, **__: None,
        }
        scores = [Score() for _ in sessions]
        for function in self.functions:
            for score, given in zip(scores, function.results(sessions, helpers), strict=True):
                _add(score, function.name, given, function.weight)
        for score, session in zip(scores, sessions, strict=True):
            for name, given in session.own_rewards.items():
                _add(score, name + "_own" * (name in score.parts), given, 1.0)
            score.parts = logged | score.parts
            score.total = None if score.fault else score.total
        return scores


def _add(score: Score, name: str, given: Any, weight: float) -> None:
    if isinstance(given, Exception):
        score.fault = f"the reward {name} failed: {describe(given)}"
        given = None
    elif isinstance(given, Mapping):
        if (key := next((x for x in ("score", "reward") if x in given), None)) is None:
            raise InputError(
                f"the reward {name} gave a dictionary of {', '.join(map(str, given))}; put the "
                'reward under the key "score". The other numbers are then logged'
            )
        others = {f"{name}/{k}": x for k, x in given.items() if k != key and _is_number(x)}
        score.parts |= {k: float(x) for k, x in others.items() if math.isfinite(x)}
        given = given[key]
    if given is not None and not (_is_number(given) and not abs(weight * float(given)) > _LARGEST):
        raise InputError(
            f"the reward {name} gave {given!r:.40}, and not None or a number of at most "
            f"{_LARGEST:g} in size"
        )
    if given is None or not math.isfinite(given):
        score.parts[name] = None
    else:
        score.parts[name] = float(given)
        score.total = (score.total or 0.0) + weight * float(given)


def _is_number(x: Any) -> bool:
    return hasattr(x, "__float__") and not isinstance(x, str) and np.ndim(x) == 0


def _takes_three(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("task", "answer", "files")
    except TypeError:
        return False
    return True


def _messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    trace = Trace(Origin(""), "", conversation=Conversation(tuple(messages)))
    return to_chat(trace, "transformers", bare=True)["messages"]


def _batch_inputs(sessions: Sequence[Session]) -> dict[str, Any]:
    """Prompts and completions are text or messages, as the task's prompt was given."""
    keys = {key for session in sessions for key in session.task.columns} - {"prompt"}
    inputs = {key: [copy.deepcopy(x.task.columns.get(key)) for x in sessions] for key in keys}
    inputs |= {name: [] for name in _BATCH_INPUTS}
    for session in sessions:
        prompt: Any = _messages(session.messages[: session.prompt_length])
        completion: Any = _messages(session.messages[session.prompt_length :])
        if not session.task.is_chat:
            prompt = prompt[-1]["content"]
            completion = ["", *(x["content"] for x in completion if x["role"] == "assistant")][-1]
        inputs["prompts"].append(prompt)
        inputs["completions"].append(completion)
        inputs["completion_ids"].append(list(session.tokens))
        inputs["environments"].append(getattr(session.environment, "instance", None))
    return inputs
