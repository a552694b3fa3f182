"""A language model's episodes: as tokens, as rollouts for a rule, and as traces.

A rollout's steps are the tokens that the model spoke. The prompt and the tools' replies are only
their context, so no loss can reach them.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from disco._src.core.conversation import Conversation
from disco._src.core.errors import InputError
from disco._src.core.types import Rollout
from disco._src.language.chat import ChatFormat
from disco._src.language.choices import Choice
from disco._src.language.forest import ROOT, PrefixTree
from disco._src.language.tasks.rewards import Score
from disco._src.traces.chats.chat import cut_answer
from disco._src.traces.trace import Trace


@dataclasses.dataclass
class Episode:
    tree: PrefixTree
    conversation: Conversation = dataclasses.field(default_factory=lambda: Conversation(()))
    score: Score = dataclasses.field(default_factory=lambda: Score(0.0))
    is_cut: bool = False  # It ran out of tokens or of turns before it gave an answer.
    has_cut_reply: bool = False  # A tool's reply lost its middle.
    # By step: the node that it was spoken after, its choice, and its message's number.
    nodes: list[int] = dataclasses.field(default_factory=list)
    choices: list[Choice] = dataclasses.field(default_factory=list)
    messages: list[int] = dataclasses.field(default_factory=list)

    @property
    def reward(self) -> float | None:
        """None if it is left out."""
        return self.score.total

    def add_step(self, node: int, choice: Choice, message: int) -> None:
        self.nodes.append(node)
        self.choices.append(choice)
        self.messages.append(message)

    def rollout(self) -> Rollout:
        """[L, 1]. It is paid at its last step. Its last observation repeats the one before."""
        length = len(self.choices)
        last = (np.arange(length) == length - 1)[:, None]
        tokens = np.array([x.tokens for x in (*self.choices, self.choices[-1])], np.int32)
        message = np.array([*self.messages, self.messages[-1]], np.int32)
        fields: dict[str, Any] = dict(  # noqa: C408 (NumPy's arrays stand in for JAX's)
            observation={"message": message[:, None], "tokens": tokens[:, None]},
            first=(np.arange(length + 1) == 0)[:, None],
            action=np.zeros((length, 1), np.int32),
            reward=np.float32(self.reward or 0) * last,
            terminated=last,
            truncated=np.zeros_like(last),
            valid=np.ones_like(last),
            behaviour_logits=np.array([x.log_probs for x in self.choices], np.float32)[:, None],
        )
        return Rollout(**fields)

    def stored_rollout(self) -> Rollout:
        """[L, 1]. A cut episode ends by truncation here. For a rule, every episode terminates."""
        rollout = self.rollout()
        if not self.is_cut:
            return rollout
        return dataclasses.replace(
            rollout, terminated=rollout.truncated, truncated=rollout.terminated
        )


def has_own_tokens(trace: Trace, chat: ChatFormat) -> bool:
    """Whether a model with this vocabulary spoke it."""
    return trace.rollout is not None and trace.origin.task_digest == chat.digest


def episode_of(trace: Trace, chat: ChatFormat, max_tokens: int) -> Episode:
    """In a tree of its own. Answers of weight 0 are only context."""
    assert trace.conversation is not None
    steps = list(_steps(trace, chat))
    if (length := sum(len(unread) for unread, _, _ in steps)) > max_tokens:
        raise InputError(
            f"an episode of the warm-up has {length:,} tokens; write "
            f"--config.warmup.max_tokens={length}, or remove the longer ones"
        )
    episode, node = Episode(PrefixTree(), trace.conversation, Score(trace.reward or 0.0)), ROOT
    for unread, choice, message in steps:
        node = episode.tree.extend(node, unread)
        episode.add_step(node, choice, message)
    return episode


def length_of(trace: Trace, chat: ChatFormat) -> int:
    """The size of its episode's tree."""
    return sum(len(unread) for unread, _, _ in _steps(trace, chat))


def _steps(trace: Trace, chat: ChatFormat) -> Iterator[tuple[list[int], Choice, int]]:
    """For each token that was spoken: those read since the one before, its choice, its message."""
    assert trace.conversation is not None
    messages, spoken, last = trace.conversation.messages, None, None
    for number, message in enumerate(messages):
        if message.role != "assistant" or message.weight == 0 or not number:
            continue
        if has_own_tokens(trace, chat):  # Encoding its text again could give other tokens.
            choices = list(_stored_choices(trace, number))
        else:
            choices = list(map(Choice.certain, chat.turn(chat.spoken_text(message))))
            if number == cut_answer(trace) and len(choices) > 1:
                choices.pop()  # It never chose to end there.
        unread = chat.between(messages[:number], spoken, last, trace.conversation.tools)
        unread[:0] = [] if last is None else [last]
        for choice in choices:
            yield unread, choice, number
            unread = [int(choice.tokens[0])]
        spoken, last = number, unread[-1]


def _stored_choices(trace: Trace, message: int) -> Sequence[Choice]:
    assert trace.rollout is not None
    seen, log_probs = trace.rollout.observation, np.asarray(trace.rollout.behaviour_logits)
    steps = np.flatnonzero(seen["message"][:-1, 0] == message)
    return [Choice(seen["tokens"][step, 0], log_probs[step, 0]) for step in steps]
