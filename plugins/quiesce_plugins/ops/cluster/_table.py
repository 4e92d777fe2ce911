"""The tools of other processes, as their advertisements list them, mounted here."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import anyio
import msgspec

from quiesce import InvalidInput, Plugin
from quiesce.contracts.network import EXPIRY, Network
from quiesce.shared.offers import Offer

from ._caller import Caller
from ._wire import FORMAT, Advertisement

_TICK = 0.25
_logger = logging.getLogger("quiesce")


@dataclass
class _Page:
    data: bytes
    provider: str
    worker: str
    offers: dict[str, tuple[str, Offer]]  # by name, each with its contract
    age: float = 0.0


class Table:
    def __init__(self, plugin: Plugin, network: Network) -> None:
        self._plugin = plugin
        self._network = network
        self._caller = Caller(network, self._providers)
        self._pages: dict[str, _Page] = {}
        self._mounted: dict[str, tuple[object, Callable[[], None]]] = {}
        self._changed = anyio.Event()

    def hear(self, key: str, data: bytes | None) -> None:
        page = self._pages.get(key)
        if page and page.data == data:
            page.age = 0
            return
        self._pages.pop(key, None)
        if data is not None:
            self._pages[key] = _read_page(key, data)
        self._changed.set()

    async def run(self) -> None:
        """Age is counted in ticks while connected, so that our own stall or outage expires nobody else."""
        while True:
            with anyio.move_on_after(_TICK):
                while True:
                    await self._changed.wait()
                    self.mount()
            for key, page in list(self._pages.items()):
                page.age += _TICK if self._network.connected else 0
                if page.age > EXPIRY:
                    self.hear(key, None)

    def mount(self) -> None:
        self._changed = anyio.Event()
        offered: dict[str, list[tuple[str, Offer, str]]] = {}
        for page in self._pages.values():
            for name, (contract, offer) in page.offers.items():
                offered.setdefault(name, []).append((contract, offer, page.worker))
        for name in self._mounted.keys() - offered.keys():
            self._mounted.pop(name)[1]()
        for name, offers in offered.items():
            # Where versions differ, the newest is the one that a deploy is moving to.
            contract, offer, _ = max(offers, key=lambda each: (each[1].since, each[0], each[2]))
            workers = sorted(worker for other, _, worker in offers if other == contract)
            mounted, unmount = self._mounted.get(name, (None, lambda: None))
            if mounted != (offer, workers):
                unmount()
                self._mounted[name] = (offer, workers), self._mount(offer, contract, workers)

    def _mount(self, offer: Offer, contract: str, workers: list[str]) -> Callable[[], None]:
        try:
            tool = offer.as_tool(partial(self._caller.call, offer, contract), {"workers": workers})
        except InvalidInput as error:
            _logger.warning("a tool of %s is not mounted: %s", workers[0], error)
            return lambda: None
        return self._plugin.mount(tool, fallback=True)

    def _providers(self, name: str, contract: str) -> list[str]:
        pages = self._pages.values()
        return [page.provider for page in pages if name in page.offers and page.offers[name][0] == contract]


def _read_page(key: str, data: bytes) -> _Page:
    page = _Page(data, "", "", {})
    try:
        advertisement = msgspec.json.decode(data, type=Advertisement)
    except (ValueError, RecursionError) as error:
        _logger.warning('the entry "%s" of the mount table is ignored: %s', key, error)
        return page
    if advertisement.format != FORMAT:
        _logger.warning('the entry "%s" of the mount table is ignored: its format is not %d', key, FORMAT)
        return page
    page.provider = advertisement.provider
    page.worker = advertisement.worker or advertisement.provider
    for index, raw in enumerate(advertisement.tools):
        try:
            offer = msgspec.json.decode(raw, type=Offer)
            page.offers[offer.name] = offer.contract(), offer
        except (ValueError, RecursionError) as error:
            _logger.warning('tool %d in the entry "%s" of the mount table is ignored: %s', index, key, error)
    return page
