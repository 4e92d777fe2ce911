"""quiesce inside a FastAPI app, with no config file. The model is scripted.

    pip install fastapi
    uvicorn app:app
    curl -N localhost:8000/sessions/s1/messages -H 'Idempotency-Key: m1' --json '{"text": "Where is order 7?"}'

With WORKER=0 the app only sends and follows, and `python app.py` runs the turns in a process of its own.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import msgspec
import order_tools
from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from quiesce import InvalidInput, Kernel

CONFIG = {
    "url": os.environ.get("QUIESCE_URL", "sqlite:///.quiesce/state.db"),
    "agents": {"default": {"instructions": "Help customers with their orders.", "tools": ["order_status"]}},
    "models": {
        "default": {
            "backend": "scripted",
            "latency": 0.2,
            "steps": [
                {"when": r"order (?P<id>\d+)", "calls": [{"name": "order_status", "arguments": {"order": "$id"}}]},
                {"when": r"order (?P<id>\d+)", "text": "Order $id is $result."},
            ],
        }
    },
}


def worker() -> Kernel:
    orders = order_tools.Orders({"7": "on its way"})  # the app's own service, which tools ask for by type
    return Kernel(CONFIG, plugins=[order_tools], services={order_tools.Orders: orders})


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # uvicorn keeps its signals. When it leaves this block, the kernel drains.
    async with Kernel(CONFIG, role="client") if os.environ.get("WORKER") == "0" else worker() as app.state.kernel:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/sessions/{session}/messages")
async def send(
    session: str, text: Annotated[str, Body(embed=True)], idempotency_key: Annotated[str, Header()]
) -> StreamingResponse:
    """Stream the turn as server-sent events. After a disconnect, the same key follows the same turn."""
    kernel: Kernel = app.state.kernel
    following = kernel.stream("agent:default", text, session=session, id=idempotency_key)

    async def events() -> AsyncIterator[bytes]:
        async with following as updates:
            yield b": accepted\n\n"
            async for update in updates:  # Started and Output, then Committed, Waiting or Failed
                yield b"data: %b\n\n" % msgspec.json.encode(update)

    body = events()
    await anext(body)  # the message is durable, or refused, before the response starts
    return StreamingResponse(body, media_type="text/event-stream")


@app.exception_handler(InvalidInput)
async def refuse(request: Request, error: InvalidInput) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)


async def work() -> None:
    async with worker():
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(work())
