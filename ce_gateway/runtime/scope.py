"""What one plugin has added to a running gateway, so that all of it can be taken away again."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from contextvars import ContextVar

from ce_gateway.runtime.tasks import Tasks, Work

#: The scope of the plugin whose `startup`, or background task, is running.
current_scope: ContextVar["Scope | None"] = ContextVar("current_scope", default=None)


class Scope:
    def __init__(self, plugin: str) -> None:
        self.plugin = plugin
        self.listens = False
        self.tasks = Tasks(lambda: current_scope.set(self))
        self._undo = ExitStack()
        self._cleanup = AsyncExitStack()

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = current_scope.set(self)
        try:
            yield
        finally:
            current_scope.reset(token)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def on_close(self, close: Callable[[], Awaitable[object]]) -> None:
        self._cleanup.push_async_callback(close)

    def withdraw(self) -> None:
        """Take out its hooks, routes, checks, metrics and withheld headers, all in one step."""
        self._undo.close()

    async def close(self) -> None:
        """Stop its tasks, and then release what they used, last added first."""
        await self.tasks.stop()
        await self._cleanup.aclose()


def undo_with_scope(undo: Callable[[], object]) -> None:
    """Say how to take back what is being added. Outside any scope, it stays for good."""
    if (scope := current_scope.get()) is not None:
        scope.on_undo(undo)


class Moment:
    """Work that scopes have left for one moment in a gateway's life, in the order given."""

    def __init__(self) -> None:
        self._works: list[tuple[Scope, Work]] = []

    def add(self, scope: Scope, work: Work) -> None:
        self._works.append(entry := (scope, work))
        scope.on_undo(lambda: self._works.remove(entry))

    async def run(self, only: Scope | None = None) -> None:
        for scope, work in list(self._works):
            if only in (None, scope):
                with scope.entered():
                    await work()
