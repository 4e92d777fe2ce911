"""A TCP proxy on loopback, in front of a test's own server, that fails as networks do."""

import asyncio
import socket
import struct
from contextlib import contextmanager, suppress


class Proxy:
    def __init__(self, server, rewrite=lambda data: data):
        self._server = server
        self._rewrite = rewrite
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._latency = 0.0
        self._links = {}  # the task that serves a client: its sockets
        self._lost = set()  # links that will never carry anything again

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"nats://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        links = list(self._links)
        self.reset()
        await asyncio.gather(*links, return_exceptions=True)

    @property
    def clients(self):
        return len(self._links.keys() - self._lost)

    @contextmanager
    def stall(self):
        """Nothing passes. Afterwards all of it arrives, late."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    @contextmanager
    def black_hole(self):
        """Nothing passes, and neither end is told. Afterwards only new connections work."""
        with self.stall():
            try:
                yield
            finally:
                self._lost.update(self._links)

    @contextmanager
    def latency(self, seconds):
        self._latency = seconds
        try:
            yield
        finally:
            self._latency = 0.0

    def reset(self):
        for link, writers in self._links.items():
            for writer in writers:
                with suppress(OSError):
                    writer.get_extra_info("socket").setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )
                writer.transport.abort()
            link.cancel()

    async def _serve(self, from_client, to_client):
        link = asyncio.current_task()
        writers = self._links[link] = [to_client]
        try:
            with suppress(OSError, ExceptionGroup, asyncio.CancelledError):
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server.port)
                writers.append(to_server)
                async with asyncio.TaskGroup() as pumps:
                    pumps.create_task(self._pump(link, from_client, to_server))
                    pumps.create_task(self._pump(link, from_server, to_client))
        finally:
            del self._links[link]
            for writer in writers:
                writer.transport.abort()

    async def _pump(self, link, reader, writer):
        while True:
            data = await reader.read(1 << 20)
            await asyncio.sleep(self._latency)
            await self._flowing.wait()
            if link in self._lost:
                await asyncio.Future()
            if not data:
                writer.close()
                return
            writer.write(self._rewrite(data))
            await writer.drain()
