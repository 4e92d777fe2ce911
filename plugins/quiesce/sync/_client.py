"""The client."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from typing import Any, Self, TypeVar

import anyio.to_thread

from quiesce import Config, InvalidInput, Kernel, Subject, Transaction, chat
from quiesce.lowlevel import prepare_to_write

from ._blocking import Blocking
from ._loop import Loop

T = TypeVar("T")


class Client(Blocking):
    """A `Kernel` in the role "client", with the same methods, none of them async. Threads may share one.

    It connects when it is first used, and again in each forked process. With no `config` it reads `quiesce.toml`.
    """

    def __init__(self, config: Config | Mapping[str, Any] | None = None) -> None:
        if config is None:
            config = Config.load()
        elif not isinstance(config, Config):
            config = Config(config)
        super().__init__(Loop(config), lambda kernel: kernel)
        self._prepared: Kernel | None = None

    def __enter__(self) -> Self:
        with self._loop.in_use():
            return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect, and stop the client's thread. A later call starts it again."""
        self._loop.close()

    def emit(self, subject: str | Subject[T], data: T | None = None, **options: Any) -> str:
        """As `Kernel.emit`. A `connection` is used in the calling thread."""
        id: str = self._store(Kernel.emit, subject, data, **options)
        return id

    def send(self, handler: str | Callable[..., Any], data: Any = None, **options: Any) -> tuple[str, str]:
        """As `Kernel.send`. A `connection` is used in the calling thread."""
        sent: tuple[str, str] = self._store(Kernel.send, handler, data, **options)
        return sent

    def transact(self, change: Callable[[Any], T]) -> T:
        """As `Kernel.transact`, with a plain function, which runs in another thread."""

        async def in_thread(state: Transaction) -> T:
            return await anyio.to_thread.run_sync(change, Blocking(self._loop, lambda _: state))

        result: T = self._loop.call(lambda kernel: kernel.transact(in_thread))
        return result

    def conversations(self, scope: str | None = None) -> Blocking:
        """A scope's `quiesce.chat.Conversations`."""
        return self.wrap(lambda kernel: chat.Conversations(kernel, scope))

    @property
    def desk(self) -> Blocking:
        """The `quiesce.chat.Desk`, which lists and answers approvals."""
        return self.wrap(chat.Desk)

    @property
    def admin(self) -> Blocking:
        """The functions of `quiesce.admin`, without their first argument."""
        return self.wrap(_Admin)

    def wrap(self, make: Callable[[Kernel], Any]) -> Blocking:
        """The same for any other async object that is made from a kernel. `make` is called at each use."""
        return Blocking(self._loop, make)

    def _store(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        connection = options.get("connection")
        if connection is None:
            return self._loop.call(lambda kernel: method(kernel, *args, **options))
        if inspect.iscoroutinefunction(getattr(connection, "commit", None)):
            raise InvalidInput("an async connection needs an async Kernel, and not a Client")
        # A connection belongs to its thread. With one that is not async, the coroutine never suspends.
        with self._loop.in_use() as (kernel, _):
            if kernel is not self._prepared:
                self._loop.call(prepare_to_write)
                self._prepared = kernel
            try:
                method(kernel, *args, **options).send(None)
            except StopIteration as ended:
                return ended.value
        raise AssertionError("it has suspended")


class _Admin:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __getattr__(self, name: str) -> Any:
        found = getattr(import_module("quiesce.admin"), name)
        if not inspect.isfunction(found):
            return found
        return wraps(found)(lambda *args, **options: found(self._kernel, *args, **options))
