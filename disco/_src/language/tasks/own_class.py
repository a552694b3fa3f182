"""A user's class as an environment, in the style of TRL's `environment_factory`."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from disco._src.core.conversation import Call
from disco._src.core.errors import InputError, describe
from disco._src.core.imports import blaming
from disco._src.language.pretrained.folder import extra
from disco._src.language.tasks.awaiting import awaited
from disco._src.language.tasks.base import Task, TextEnvironment, Unscored


class OwnClass(TextEnvironment):
    """`reset` gets the task's columns, `get_reward` pays, and other public methods are tools."""

    is_thread_safe = False

    def __init__(self, factory: Callable[[], Any], name: str, task: Task):
        self._name = f"the environment {name}"
        self._task = task
        with blaming(self._name):
            self.instance = factory()
        kind = type(self.instance)
        methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
        if "reset" not in methods:
            raise InputError(f"{self._name} has no method reset(self, **kwargs)")
        if "get_reward" in methods:
            self.reward_name = kind.__name__
        tools = [x for x in methods if x not in ("reset", "get_reward") and not x.startswith("_")]
        self.tools = list(map(self._schema, tools))
        self._parameters = inspect.signature(self.instance.reset).parameters

    @property
    def takes_seed(self) -> bool:
        return "seed" in self._parameters

    def reset(self) -> str:
        takes_any = any(x.kind is x.VAR_KEYWORD for x in self._parameters.values())
        row = {k: x for k, x in self._task.columns.items() if takes_any or k in self._parameters}
        with blaming(f"reset of {self._name}"):
            opening = awaited(self.instance.reset(**copy.deepcopy(row)))
        if not isinstance(opening, str | None):
            raise InputError(f"reset of {self._name} gave {opening!r:.40}; return text or None")
        return opening or ""

    def call(self, call: Call) -> str:
        arguments: Any = copy.deepcopy(call.arguments)
        try:
            return str(awaited(getattr(self.instance, call.name)(**arguments)))
        except Exception as error:
            return f"error: {describe(error)}"

    def reward(self, answer: str | None) -> Any:
        try:
            return awaited(self.instance.get_reward())
        except Exception as error:
            raise Unscored(describe(error)) from error

    def _schema(self, name: str) -> dict[str, Any]:
        """By transformers, so that a model sees the tool as it does in TRL."""
        utilities = extra("transformers.utils")
        try:
            return utilities.get_json_schema(getattr(self.instance, name))
        except Exception as error:
            raise InputError(
                f"{name} of {self._name} is no tool ({describe(error)}); give it type hints and a "
                "docstring that lists its Args, or begin its name with _"
            ) from error
