"""What a guest's plugin is given in place of the worker's own services."""

import os
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn

import msgspec

from quiesce import Config, Ending, InvalidInput, Kernel, Subject, TurnRecord
from quiesce.lowlevel import copy_json, decode_json, handler_name

from ._channel import Channel
from ._hooks import refuse

# The methods that cross as they are, with the type of each one's result.
KERNEL_METHODS: dict[str, Any] = {
    "emit": str,
    "send": tuple[str, str],
    "run": Ending,
    "ask": Ending,
    "cancel": bool,
    "put": bool,
    "delete": None,
    "scan": dict[str, msgspec.Raw],
    "history": list[TurnRecord],
    "sessions": list[str],
}
CLEANUP_METHODS = ("drop", "delete", "put")


def _method(channel: Channel, target: str, result: Any) -> Callable[..., Awaitable[Any]]:
    async def method(*args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], Subject):
            args = (args[0].name_for(args[1] if args[1:] else options.get("data")), *args[1:])
        elif args and callable(args[0]):
            args = (handler_name(args[0]), *args[1:])
        return decode_json(await channel.request(target, copy_json([args, options], "the value")), result)

    return method


class GuestKernel:
    def __init__(self, channel: Channel, config: Config, role: str) -> None:
        self.config = config
        self.role = role
        self.clock = time.time
        self._channel = channel

    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        found = await _method(self._channel, "kernel get", list[msgspec.Raw])(key)
        return decode_json(found[0], type, f'"{key}"') if found else default

    async def scan(self, collection: str = "", *, type: Any = Any, **span: Any) -> dict[str, Any]:
        found = await _method(self._channel, "kernel scan", KERNEL_METHODS["scan"])(collection, **span)
        return {key: decode_json(value, type, f'"{key}"') for key, value in found.items()}

    def __getattr__(self, name: str) -> Any:
        if name in KERNEL_METHODS:
            return _method(self._channel, f"kernel {name}", KERNEL_METHODS[name])
        if name.startswith("_") or not hasattr(Kernel, name):
            raise AttributeError(f"'Kernel' object has no attribute {name!r}")
        refuse(f"kernel.{name}")


class GuestCleanup:
    def __init__(self, channel: Channel, number: int) -> None:
        for name in CLEANUP_METHODS:
            setattr(self, name, _method(channel, f"cleanup {name} {number}", None))

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"cleanup.{name}")


class GuestSecrets:
    """It knows only the variables that the guest was given. `secret` names those that the worker redacts."""

    def __init__(self, secret: list[str]) -> None:
        self._names: Mapping[str, str] = {os.environ[name]: name for name in secret if name in os.environ}

    def expand(self, text: str) -> str:
        try:
            return Config().expand(text)
        except InvalidInput as error:
            raise InvalidInput(f'{error}, and add it to the "env" of this isolated plugin') from None

    def redact(self, text: str) -> str:
        for value in sorted(self._names, key=len, reverse=True):
            text = text.replace(value, f"[secret {self._names[value]}]")
        return text
