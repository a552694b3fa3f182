"""An OpenEnv server as an environment. Each episode has a WebSocket of its own."""

import contextlib
import json
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

from disco._src.core.conversation import Call
from disco._src.core.errors import InputError, describe
from disco._src.language.pretrained.folder import extra
from disco._src.language.tasks.base import Task, TextEnvironment, tool_schema

_SECONDS = 120  # For each answer.
_MAX_BYTES = 2**24
_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


def is_address(name: str) -> bool:
    scheme, mark, _ = name.partition("://")
    return bool(mark) and scheme in _SCHEMES


class Server:
    """Making one proves that it answers."""

    def __init__(self, address: str):
        self.address = address
        scheme, _, rest = address.partition("://")
        rest = rest.rstrip("/").removesuffix("/ws")
        self.socket_url = f"{_SCHEMES[scheme]}://{rest}/ws"
        schema_url = f"{_SCHEMES[scheme].replace('ws', 'http')}://{rest}/schema"
        connection = _Connection(self)
        with contextlib.closing(connection), self.blamed():
            listed = connection.ask("mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
            own = (listed.get("result") or {}).get("tools", [])
            self.has_mcp_tools = bool(own)
            self.tools = [
                tool_schema(x["name"], x.get("description") or "", x["inputSchema"]) for x in own
            ]
            if not own:
                with urllib.request.urlopen(schema_url, timeout=_SECONDS) as response:
                    self.tools = [_step_tool(json.loads(response.read(_MAX_BYTES))["action"])]

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the OpenEnv server at {self.address} failed: {describe(error)}"
            ) from error


def _step_tool(action: dict[str, Any]) -> dict[str, Any]:
    """Every action has `metadata`, which is not the model's to fill."""
    properties = {key: x for key, x in action.get("properties", {}).items() if key != "metadata"}
    parameters = {"type": "object", "properties": properties}
    parameters |= {key: action[key] for key in ("required", "$defs") if key in action}
    return tool_schema("step", action.get("description", "Takes an action."), parameters)


class _Refused(Exception):
    """The server's error for one message."""


class _Connection:
    def __init__(self, server: Server):
        self._server = server
        self._closed = extra("websockets.exceptions").ConnectionClosed
        connect = extra("websockets.sync.client").connect
        self._stack = contextlib.ExitStack()
        with server.blamed():  # No pings: a server that computes may not answer them in time.
            opened = connect(server.socket_url, max_size=_MAX_BYTES, ping_interval=None)
            self._socket = self._stack.enter_context(opened)

    def ask(self, kind: str, data: Any) -> dict[str, Any]:
        with contextlib.suppress(self._closed):  # A server that is full says so, and closes.
            self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
        answer = json.loads(self._socket.recv(_SECONDS))
        data = answer["data"]
        if answer["type"] != "error":
            return data
        if data.get("code") == "CAPACITY_REACHED":
            most = data.get("max_sessions", 1)
            raise InputError(
                f"the OpenEnv server at {self._server.address} holds only {most} sessions at once; "
                f"raise its max_concurrent_envs, or write --config.episodes.at_once={most}"
            )
        faults = [f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in data.get("errors") or ()]
        raise _Refused("; ".join(faults) or data.get("message"))

    def close(self) -> None:
        """The server closes in turn once it has freed the session, which the next may need."""
        with self._stack, contextlib.suppress(self._closed, TimeoutError):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(_SECONDS)


class OpenEnv(TextEnvironment):
    """Its tools are the server's MCP tools, or else `step`. Its reward is the sum of the steps'."""

    reward_name = "server"

    def __init__(self, server: Server, task: Task):
        self._server = server
        self._task = task
        self.tools = server.tools
        self._connection: _Connection | None = None
        self._total = 0.0

    def reset(self) -> str:
        self._connection = _Connection(self._server)
        with self._server.blamed():
            return _as_text(self._connection.ask("reset", dict(self._task.columns))["observation"])

    def call(self, call: Call) -> str:
        assert self._connection is not None
        action = call.arguments
        if self._server.has_mcp_tools:
            action = {"type": "call_tool", "tool_name": call.name, "arguments": action}
        with self._server.blamed():
            try:
                result = self._connection.ask("step", action)
            except _Refused as error:
                return f"error: {error}"
            self._total += result.get("reward") or 0
            self.is_over = bool(result.get("done"))
            show = _tool_result if self._server.has_mcp_tools else _as_text
            return show(result["observation"])

    def reward(self, answer: str | None) -> float:
        return self._total

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()


def _as_text(observation: dict[str, Any]) -> str:
    """A lone text is shown as it is. `metadata` may hold the answer, so it is never shown."""
    shown = {key: x for key, x in observation.items() if key != "metadata" and x not in (None, "")}
    if all(isinstance(x, str) for x in shown.values()) and len(shown) <= 1:
        return "".join(shown.values())
    return json.dumps(shown, ensure_ascii=False)


def _tool_result(observation: dict[str, Any]) -> str:
    if error := observation.get("error"):
        return f"error: {error['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", "") for part in result["content"])
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
