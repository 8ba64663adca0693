"""Tells a front end which cell a call will be, which a call that is cancelled never reports."""

import asyncio

from .asynchronous import AsyncSandbox


async def next_cell(box: AsyncSandbox) -> int:
    """The number of the next cell. This waits for earlier calls, and for a cancelled one to stop."""
    async with box._kernel.turn():
        return await asyncio.to_thread(box._kernel.history.last_cell) + 1
