"""A support chat for two shops, inside a FastAPI app. The model is scripted.

    make chat-app

Or here, with fastapi and npm installed:

    quiesce new chat-hook page
    (cd page && npm install && npm run build)
    uvicorn app:app

Open http://127.0.0.1:8000 and ask for a refund. Kill the server at any moment, and start it again.
For several processes on several machines, give each the same QUIESCE_URL=nats://...
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from database import Pool
from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles

from quiesce import Config, Kernel
from quiesce.chat import Caller, asgi_app

HERE = Path(__file__).parent
LOGINS = {"Bearer ann": ("acme", "ann"), "Bearer bob": ("globex", "bob")}  # stands in for the app's own sign-in
STAFF = {"Bearer staff-for-ann": ("acme", "ann"), "Bearer staff-for-bob": ("globex", "bob")}  # they approve refunds

kernel = Kernel(Config.load(HERE / "quiesce.toml"), services={Pool: Pool(HERE / ".quiesce/shop.db")})


async def identify(request: Request) -> Caller | None:
    token = request.headers.get("authorization", "")
    if token in STAFF:
        tenant, customer = STAFF[token]
        return Caller(f"{tenant}/{customer}", {"tenant": tenant, "user": customer}, name="staff", may_approve=True)
    if (login := LOGINS.get(token)) is None:
        return None
    tenant, user = login
    return Caller(f"{tenant}/{user}", {"tenant": tenant, "user": user}, name=user)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with kernel:  # uvicorn keeps its signals. When it leaves this block, the kernel drains.
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/chat", asgi_app(kernel, identify, agents=["support"]))
app.mount("/dist", StaticFiles(directory=HERE / "page/dist", check_dir=False))


@app.get("/")
def page() -> Response:
    if not (HERE / "page/dist").exists():
        return PlainTextResponse("The page is not built. The top of app.py says how to build it.", 503)
    return FileResponse(HERE / "page/index.html")
