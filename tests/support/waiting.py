import asyncio
import inspect


async def eventually(probe, within=15):
    """The first truthy result of `probe`, sync or async. `within` only ends a failing test."""
    deadline = asyncio.get_running_loop().time() + within
    while True:
        result = probe()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert asyncio.get_running_loop().time() < deadline, f"still {result!r} after {within} s"
        await asyncio.sleep(0.02)
