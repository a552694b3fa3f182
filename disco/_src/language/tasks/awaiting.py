"""Runs a user's `async` functions from ordinary code."""

import asyncio
import functools
import inspect
import threading
from typing import Any


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, as clients bind to theirs. A notebook's own thread has one running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def gathered(values: list[Any]) -> list[Any]:
    """Awaits those that can be, all at once. An exception takes the place of its result."""
    waiting = [value for value in values if inspect.isawaitable(value)]
    if not waiting:
        return values

    async def gather() -> list[Any]:
        return await asyncio.gather(*waiting, return_exceptions=True)

    results = iter(asyncio.run_coroutine_threadsafe(gather(), _loop()).result())
    return [next(results) if inspect.isawaitable(value) else value for value in values]


def awaited(value: Any) -> Any:
    [result] = gathered([value])
    if isinstance(result, Exception):
        raise result
    return result
