"""The base of tasks where an agent lists a directory, calls tools on files, and names one."""

import abc
import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.conversation import Call, Conversation, Message
from disco._src.core.errors import InputError, check_known
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import Environment, ReferenceScores, Step

_STEMS = (
    "api", "app", "auth", "batch", "cache", "client", "config", "core", "data", "db", "errors",
    "events", "files", "graph", "hooks", "index", "jobs", "keys", "layout", "loader", "main",
    "models", "notes", "parser", "queue", "routes", "schema", "server", "setup", "store", "tasks",
    "types", "units", "utils", "views", "worker",
)  # fmt: skip
_LIST, _ANSWER = "ls", "final_answer"


class ToolState(NamedTuple):
    world: Tree
    name_seed: Array  # [] int: decides the files' names, which only the text shows.
    called: Array  # [A] bool


class ToolUse(Environment):
    """Each episode has a new directory of F files. Naming the right one pays 1, and ends it.

    Action 0 is `ls`. Then come F actions for each of `tools`, and F for `final_answer`. No file
    can be named before `ls`, and no call made twice. The observation is the replies so far.
    """

    num_files: int
    max_turns: int  # An episode with no answer by then ends, and pays 0.
    tools: Mapping[str, str]  # By name, what each does to the one file that it is given.

    def __init__(self, disable: str | Sequence[str] = ()):
        """The tools named in `disable` cannot be called."""
        disabled = [disable] if isinstance(disable, str) else list(disable)
        check_known("tool", disabled, self.tools)
        if not (2 <= self.num_files <= len(_STEMS) and self.max_turns >= 2):
            raise InputError(f"a task has 2 to {len(_STEMS)} files, and 2 or more turns")
        self._enabled = [name for name in self.tools if name not in disabled]
        on_files = [(t, file) for t in (*self.tools, _ANSWER) for file in range(self.num_files)]
        self._actions = [(_LIST, 0), *on_files]
        self.num_actions = len(self._actions)

    @abc.abstractmethod
    def draw(self, key: Key) -> Tree:
        """A world: any pytree that says what is in the directory."""

    @abc.abstractmethod
    def right_file(self, world: Tree) -> Array:
        """[] int"""

    @abc.abstractmethod
    def replies(self, world: Tree) -> Mapping[str, ArrayLike]:
        """By tool, [F] or [F, D]: its reply on each file, in numbers. "ls" may have one too."""

    @abc.abstractmethod
    def prompt(self, world: Tree) -> str:
        """The task in words. This and the methods below run on the host, on NumPy arrays."""

    @abc.abstractmethod
    def reply_text(self, world: Tree, tool: str, file: int, names: Sequence[str]) -> str:
        """What `tool` prints for the file of that number."""

    def file_name(self, world: Tree, file: int, stem: str) -> str:
        """The name of the file of that number, from a `stem` that was drawn for it."""
        return f"{stem}.txt"

    def arguments(self, world: Tree, tool: str, name: str) -> dict[str, str]:
        """Those of a call of one of `tools` on the file `name`."""
        return {"path": name}

    def reset(self, task: Tree, key: Key) -> tuple[ToolState, Array]:
        world_key, name_key = jax.random.split(key)
        called = jnp.zeros(self.num_actions, bool)
        state = ToolState(self.draw(world_key), jax.random.bits(name_key), called)
        return state, self._observe(state)

    def step(self, task: Tree, state: ToolState, action: Array, key: Key) -> Step:
        state = state._replace(called=state.called | (jnp.arange(self.num_actions) == action))
        named = action - (self.num_actions - self.num_files)
        # The limit is part of the task, so it terminates: nothing could be earned past it.
        over = (named >= 0) | (state.called.sum() >= self.max_turns)
        return Step(state, self._observe(state), named == self.right_file(state.world), over)

    def action_mask(self, task: Tree, state: ToolState) -> Array:
        allowed = jnp.array([tool in (*self._enabled, _ANSWER) for tool, _ in self._actions])
        return jnp.where(state.called[0], allowed & ~state.called, jnp.arange(len(allowed)) == 0)

    def reference_scores(self, task: Tree) -> ReferenceScores:
        files, calls = self.num_files, len(self._enabled) * self.num_files
        left = (max(calls - turn, 0) for turn in range(self.max_turns - 1))
        never_answers = math.prod(count / (count + files) for count in left)
        return ReferenceScores((1 - never_answers) / files, 1.0)

    def narrator(self, task: Tree, state: ToolState) -> Callable[[Sequence[int]], Conversation]:
        world = state.world
        stems = sorted(random.Random(int(state.name_seed)).sample(_STEMS, self.num_files))
        names = [self.file_name(world, file, stem) for file, stem in enumerate(stems)]
        prompt, schemas = Message("user", self.prompt(world)), self._schemas(world)

        @functools.cache
        def exchange(turn: int, action: int) -> list[Message]:
            (tool, file), call_id = self._actions[action], f"call_{turn:04d}"
            call = Call(call_id, tool, self._arguments(world, tool, names[file]))
            if tool == _ANSWER:
                return [Message("assistant", calls=(call,))]
            text = "\n".join(names) if tool == _LIST else self.reply_text(world, tool, file, names)
            return [Message("assistant", calls=(call,)), Message("tool", text, call_id=call_id)]

        def narrate(actions: Sequence[int]) -> Conversation:
            messages = (message for turn in enumerate(actions) for message in exchange(*turn))
            return Conversation((prompt, *messages), schemas)

        return narrate

    def _observe(self, state: ToolState) -> Array:
        """[D]: for each call, whether it was made, and its reply or else zeros."""
        files, replies = self.num_files, self.replies(state.world)
        made = {_LIST: jnp.broadcast_to(state.called[0], files)}
        made |= dict(zip(self.tools, state.called[1:-files].reshape(-1, files), strict=True))
        parts = [state.called[:-files]]
        for tool, reply in replies.items():
            parts.append(jnp.where(made[tool][:, None], jnp.reshape(reply, (files, -1)), 0).ravel())
        return jnp.concatenate(parts, dtype=float)

    def _arguments(self, world: Tree, tool: str, name: str) -> dict[str, str]:
        if tool in self.tools:
            return self.arguments(world, tool, name)
        return {"path": name} if tool == _ANSWER else {}

    def _schemas(self, world: Tree) -> tuple[dict[str, Any], ...]:
        texts = {_LIST: "Lists the directory.", **{t: self.tools[t] for t in self._enabled}}
        texts[_ANSWER] = "Names the file that the task asks for, and ends the task."
        schemas = []
        for name, text in texts.items():
            keys = {key: {"type": "string"} for key in self._arguments(world, name, "")}
            parameters = {"type": "object", "properties": keys, "required": list(keys)}
            function = {"name": name, "description": text, "parameters": parameters}
            schemas.append({"type": "function", "function": function})
        return tuple(schemas)
