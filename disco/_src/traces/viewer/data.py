"""One trace as the viewer shows it: its prompt, its turns, its frames and its raw arrays."""

import base64
import io
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import matplotlib
import matplotlib.image
import numpy as np
import scipy

from disco._src.core.conversation import Call, Conversation, Message
from disco._src.core.spaces import Box
from disco._src.core.types import Rollout
from disco._src.maths.distributions import policy_distribution
from disco._src.traces.trace import Trace
from disco._src.traces.viewer.tasks import opening_of

_LABEL = "label"  # Among a chat's options: whether its answer was the preferred one.
_MAX_NUMBERS = 32  # Of one observation, in the table of arrays.
_MAX_SIDE = 256  # Of a frame. A larger one is thinned out.
_MAX_TILE = 32  # Bytes that are all this small name tiles, and are no shades.
_BACKGROUND = np.array([0.07, 0.08, 0.11])
_COLOURS = np.array(matplotlib.colormaps["tab10"](range(10)))[:, :3]


def rollout_data(trace: Trace) -> dict[str, Any]:
    chat = trace.conversation
    data: dict[str, Any] = {"is_chat": chat is not None, "turns": [], "cut": _cut(trace)}
    if trace.rollout is not None:
        data["arrays"] = _arrays(trace.rollout, trace.origin.knows_policy)
        data["frames"] = _frames(trace.rollout)
        data["turns"] = [
            {"calls": [{"call": f"action {action}", "reply": f"reward {reward}"}]}
            for action, reward in zip(*map(data["arrays"].get, ("action", "reward")), strict=True)
        ]
    if chat is not None:
        # Only an environment's own tools are sure to keep one order of arguments.
        orders = {} if trace.rollout is None else _argument_orders(chat)
        data["turns"] = _turns(chat.messages[len(opening_of(trace)) :], orders)
        data["preferred"] = chat.options.get(_LABEL)
    if _has_tokens(trace):
        data["arrays"] = _token_columns(trace) | data["arrays"]
    return data


def prompt_data(trace: Trace) -> dict[str, str]:
    """All that the agent was given before its first turn, in the parts that the page shows."""
    conversation = trace.conversation or Conversation(())
    opening = opening_of(trace)
    system = [m for m in opening if m.role in ("system", "developer")]
    others = [m for m in opening if m not in system]
    if others[-1:] == [Message("user", trace.task)]:
        others.pop()
    options = {key: x for key, x in conversation.options.items() if key != _LABEL}
    return {
        "task": trace.task,
        "system": _transcript(system, "system"),
        "opening": "" if (text := _transcript(others, "user")) == trace.task else text,
        "tools": "\n".join(json.dumps(tool, ensure_ascii=False) for tool in conversation.tools),
        "options": json.dumps(options, ensure_ascii=False) if options else "",
    }


def _has_tokens(trace: Trace) -> bool:
    """Whether a language model spoke it, so that a step is a token and not a turn."""
    seen = None if trace.rollout is None else trace.rollout.observation
    has_leaves = isinstance(seen, dict) and seen.keys() == {"message", "tokens"}
    return has_leaves and trace.conversation is not None and trace.origin.env is None


def _token_columns(trace: Trace) -> dict[str, list[int]]:
    """For each step, the turn that it belongs to, counted from 1, and the token that it spoke."""
    assert trace.rollout is not None
    assert trace.conversation is not None
    seen, first = trace.rollout.observation, len(opening_of(trace))
    roles = [message.role for message in trace.conversation.messages]
    answers = [i for i, role in enumerate(roles) if role == "assistant" and i >= first]
    turns = np.searchsorted(answers, seen["message"][:-1, 0], side="right")
    return {"turn": turns.tolist(), "token": seen["tokens"][:-1, 0, 0].tolist()}


def _cut(trace: Trace) -> str:
    """Why the episode stops before its task has ended. Empty if it does not."""
    if trace.rollout is None:
        return ""
    is_terminated = trace.rollout.terminated[-1, 0]
    if trace.conversation is not None and _has_tokens(trace):
        # Older traces mark every episode as terminated.
        if trace.conversation.messages[-1].role != "assistant":
            return "It ran out of turns before it answered."
        return "" if is_terminated else "Its last turn ran out of tokens."
    if is_terminated:
        return ""
    if trace.rollout.truncated[-1, 0]:
        return "It reached a limit on its steps."
    return "The recording ends before the episode does."


def _transcript(messages: list[Message], usual_role: str) -> str:
    """Each message after its speaker, unless there is just one, of the usual kind."""
    if [_speaker(message) for message in messages] == [usual_role]:
        return messages[0].content
    return "\n\n".join(map(_message_text, messages))


def _message_text(message: Message) -> str:
    thought = message.thought and f"<think>{message.thought}</think>"
    parts = [thought, message.content, *(_call_text(call, {}) for call in message.calls)]
    return f"{_speaker(message)}: " + "\n".join(filter(None, parts))


def _speaker(message: Message) -> str:
    weight = "" if message.weight is None else f"weight {message.weight:g}"
    remarks = [message.name, weight, "not trained on" * (message.weight == 0)]
    return message.role + (f" ({', '.join(filter(None, remarks))})" if any(remarks) else "")


def _turns(messages: Sequence[Message], orders: dict[str, list[str]]) -> list[dict[str, Any]]:
    """Each is one of the agent's messages, with what came back before its next."""
    turns: list[dict[str, Any]] = []
    waiting: list[tuple[Call, dict[str, str]]] = []
    for message in messages:
        speaker = _speaker(message)
        if message.role == "assistant":
            waiting = [(call, {"call": _call_text(call, orders)}) for call in message.calls]
            calls = [shown for _, shown in waiting]
            turns.append({"thought": message.thought, "text": message.content, "calls": calls})
            if speaker != "assistant":
                turns[-1]["speaker"] = speaker
        elif asked := [pair for pair in waiting if pair[0].id == message.call_id != ""]:
            waiting.remove(asked[0])
            call, shown = asked[0]
            shown["reply"] = message.content
            if speaker not in ("tool", f"tool ({call.name})"):
                shown["speaker"] = speaker
        else:
            turns[-1].setdefault("notes", []).append(_message_text(message))
    return turns


def _argument_orders(conversation: Conversation) -> dict[str, list[str]]:
    """By tool, the names of its parameters."""
    functions = [tool.get("function", tool) for tool in conversation.tools]
    return {f.get("name"): list(f.get("parameters", {}).get("properties", ())) for f in functions}


def _call_text(call: Call, orders: dict[str, list[str]]) -> str:
    """As a shell would have it, if the arguments are single words in their tool's order."""
    if isinstance(call.arguments, str):
        return f"{call.name} {call.arguments}"
    if list(call.arguments) == orders.get(call.name) == ["command"]:
        return str(call.arguments["command"])
    values = list(call.arguments.values())
    plain = all(isinstance(x, str) and x.split() == [x] for x in values)
    if plain and list(call.arguments) == orders.get(call.name, []):
        return " ".join([call.name, *values])
    return f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}"


def _arrays(rollout: Rollout, knows_policy: bool) -> dict[str, list[Any]]:
    """By field, its rows. Numbers are text, since JSON has no NaN."""
    episode = jax.tree.map(lambda x: x[:, 0], rollout)
    leaves = [x.reshape(len(x), -1) for x in jax.tree.leaves(episode.observation)]
    arrays = {
        "observation": ["; ".join(map(_numbers, row)) for row in zip(*leaves, strict=True)],
        "first": episode.first.astype(int).tolist(),
        "action": [_numbers(x) if x.ndim else int(x) for x in episode.action],
        "reward": list(map(_exact, episode.reward)),
        "terminated": episode.terminated.astype(int).tolist(),
        "truncated": episode.truncated.astype(int).tolist(),
        "valid": episode.valid.astype(int).tolist(),
    }
    logits = episode.behaviour_logits
    if episode.action_mask is not None:
        logits = np.where(episode.action_mask[:-1], logits, np.finfo(np.float32).min)
        arrays["legal actions"] = [_numbers(np.flatnonzero(row)) for row in episode.action_mask]
    if knows_policy and isinstance(box := episode.action_space, Box):
        mean, log_std = np.split(logits, 2, axis=-1)
        for name, rows in (
            ("mean", box.centre + box.scale * mean),
            ("deviation", box.scale * np.exp(log_std)),
        ):
            arrays[name] = [*map(_numbers, rows.astype(np.float32))]
    elif knows_policy and episode.action_space is not None:
        policy = policy_distribution({"logits": logits}, None, episode.action_space)
        arrays["probability"] = [f"{x:.4g}" for x in np.exp(policy.log_prob(episode.action))]
    elif knows_policy:
        policy = scipy.special.softmax(logits, axis=-1)
        taken = np.take_along_axis(policy, episode.action[:, None].astype(int), axis=-1)
        arrays["probability"] = [f"{x:.4g}" for x in taken.ravel().tolist()]
    return arrays


def _exact(number: np.generic) -> str:
    """The shortest text that gives this number back in its own dtype."""
    return str(int(number) if number.dtype == bool else number).removesuffix(".0")


def _numbers(row: np.ndarray) -> str:
    if len(row) <= _MAX_NUMBERS:
        return " ".join(map(_exact, row))
    row = row.astype(float)
    return f"{len(row):,} numbers from {row.min():g} to {row.max():g}, sum {row.sum():.9g}"


def _frames(rollout: Rollout) -> dict[str, Any] | None:
    """One PNG that holds every frame in rows, if the observation has a grid or an image."""
    leaves = [x[:, 0] for x in jax.tree.leaves(rollout.observation)]
    grids = [x for x in leaves if x.ndim in (3, 4) and min(x.shape[1:3]) > 1 and x.size]
    if not grids:
        return None
    grid = max(grids, key=np.size)
    stride = math.ceil(max(grid.shape[1:3]) / _MAX_SIDE)
    frames = _coloured(grid[:, ::stride, ::stride])
    (count, height, width, _), columns = frames.shape, math.ceil(math.sqrt(len(frames)))
    sheet = np.pad(frames, ((0, -count % columns), (0, 0), (0, 0), (0, 0)))
    sheet = sheet.reshape(-1, columns, height, width, 3).swapaxes(1, 2)
    matplotlib.image.imsave(
        png := io.BytesIO(), sheet.reshape(-1, columns * width, 3), format="png"
    )
    address = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"sheet": address, "width": width, "height": height, "columns": columns}


def _coloured(grid: np.ndarray) -> np.ndarray:
    """[N, H, W, 3] uint8, from [N, H, W] or [N, H, W, C]. Each channel has a colour of its own."""
    grid = grid.reshape(*grid.shape[:3], -1)
    if grid.dtype == np.uint8 and grid.max() > _MAX_TILE:  # A screen, or a stack of grey ones.
        return grid if grid.shape[-1] == 3 else grid[..., -1:].repeat(3, axis=-1)
    # [C, N, H, W], since NumPy is far slower over a short last axis.
    levels = np.moveaxis(grid, -1, 0).astype(np.float32, order="C")
    levels[~np.isfinite(levels)] = 0
    levels -= levels.min(axis=(1, 2, 3), initial=0, keepdims=True)
    levels /= np.maximum(levels.max(axis=(1, 2, 3), keepdims=True), 1e-9)
    level = levels.max(axis=0)
    lit = level > 0  # Most of a grid is empty.
    colour = _COLOURS[levels[:, lit].argmax(axis=0) % len(_COLOURS)]
    frames = np.tile((255 * _BACKGROUND).astype(np.uint8), (*level.shape, 1))
    frames[lit] = 255 * (_BACKGROUND + level[lit][:, None] * (colour - _BACKGROUND))
    return frames
