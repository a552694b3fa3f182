"""One episode as text, in any environment."""

import dataclasses
from collections.abc import Callable
from typing import Any

from disco._src.core.conversation import Call, Conversation, Message
from disco._src.core.errors import InputError, unknown_name
from disco._src.language.calls import Syntax
from disco._src.language.tasks.base import Task, TextEnvironment, Unscored


class Session:
    """A turn with calls gets their replies. Any other is the answer, and ends the episode."""

    def __init__(self, task: Task, environment: TextEnvironment, syntax: Syntax):
        self.task = task
        self.environment = environment
        self._syntax = syntax
        self.messages: list[Message] = []
        self.prompt_length = 0  # In messages.
        self.answer: str | None = None
        self.has_cut_reply = False
        self.tokens: list[int] = []  # Those that the model spoke.
        self.own_rewards: dict[str, Any] = {}  # By name, what its task or its environment paid.

    @property
    def conversation(self) -> Conversation:
        return Conversation(tuple(self.messages), tuple(self.environment.tools))

    @property
    def is_cut(self) -> bool:
        return self.answer is None and not self.environment.is_over

    def begin(self, system: str) -> None:
        """As in TRL, the environment's opening is joined to the prompt's last message."""
        *earlier, last = self.task.prompt or [Message("user")]
        last = dataclasses.replace(last, content=last.content + self.environment.reset())
        if not last.content.strip() and not earlier:
            raise InputError(
                "an episode has no prompt; return text from the environment's reset, or give "
                "tasks.train a file of prompts"
            )
        self.messages = [*earlier, last]
        if system and self.messages[0].role not in ("system", "developer"):
            self.messages.insert(0, Message("system", system))
        self.prompt_length = len(self.messages)

    def take_turn(self, text: str, shorten: Callable[[str], str] = str) -> bool:
        """Whether the episode goes on. Replies are kept as `shorten` leaves them."""
        message = self._syntax.read(text, self.environment.tools)
        number = len(self.messages)
        calls = [
            dataclasses.replace(call, id=f"call_{number + offset:04d}")
            for offset, call in enumerate(message.calls)
        ]
        self.messages.append(dataclasses.replace(message, calls=tuple(calls)))
        for call in calls:
            shown = shorten(whole := self._reply(call))
            self.has_cut_reply |= shown != whole
            self.messages.append(Message("tool", shown, call_id=call.id))
        if not calls:
            self.answer = message.content
        return bool(calls) and not self.environment.is_over

    def cut_short(self, text: str) -> None:
        """Records a turn that never ended. It is neither run nor an answer."""
        self.messages.append(Message("assistant", text))

    def last_words(self) -> str:
        said = [x for x in self.messages[self.prompt_length :] if x.role == "assistant"]
        return said[-1].content if said else ""

    def finish(self) -> None:
        """Fills `own_rewards`, with the exception where one could not be computed."""
        name, grade = self.environment.reward_name, self.task.grade
        try:
            if name:
                self.own_rewards[name] = self.environment.reward(self.answer)
            elif grade:  # 120, cut short, must not pass for 12.
                self.own_rewards["answer"] = 0.0 if self.is_cut else grade(self.last_words())
        except Unscored as error:
            self.own_rewards[name or "answer"] = error

    def _reply(self, call: Call) -> str:
        """The model's mistakes are replies too, so that it can learn from them."""
        names = [tool["function"]["name"] for tool in self.environment.tools]
        if isinstance(call.arguments, str):
            return "error: the call cannot be read"
        if call.name not in names:
            return f"error: {unknown_name('tool', call.name, names)}"
        if self.environment.is_over:
            return "error: the episode is over"
        return self.environment.call(call)
