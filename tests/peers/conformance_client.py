"""The client that the conformance suite runs: a kernel, and a user who logs in and answers when it asks."""

import json
import os
import sys

import anyio
import httpx2
from mcp.client.oauth import OAuthSteps, StepContext

from quiesce import Failed, Kernel, Waiting
from quiesce.chat import Desk
from quiesce.contracts.logins import Logins
from quiesce_plugins.tools.mcp._servers import Servers
from tests.support import until

LOGINS = 3


async def settings(url, scenario):
    """What a user would write in the config, from what the suite tells them."""
    given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    oauth = {"redirect_uri": "http://localhost:3000/callback"}
    if "client_id" in given:
        issuer = (await OAuthSteps().discover(StepContext(server_url=url))).authorization_server.issuer
        credentials = {"client_secret": given.get("client_secret"), "private_key": given.get("private_key_pem")}
        oauth |= {"client_id": given["client_id"], "issuer": issuer, **credentials}
    if "client-credentials" in scenario:
        oauth["grant"] = "client_credentials"
    if "cimd" in scenario:  # only an id: nobody fetches it
        oauth["client_metadata_url"] = "https://conformance-test.local/client-metadata.json"
    return {"url": url, "oauth": oauth}


async def use(kernel):
    """Calls each tool, and gives what went wrong."""
    connection = kernel.mounts.services(Servers)["mcp_servers"].shared["peer"]
    for name, tool in kernel.mounts.tools.items():
        if "mcp" in tool.meta:
            call = {"tool": name, "args": dict.fromkeys(tool.input_schema.get("required", ()), 2)}
            session, turn = await kernel.send("call", call)
            while True:
                async with kernel.follow(session, turn) as stream:
                    if not isinstance(ending := await stream.ending(), Waiting):
                        break
                for question in await Desk(kernel).pending():
                    await Desk(kernel).answer(question.id, True, by="a user", answer={})
            if isinstance(ending, Failed):
                return ending.error
    return connection.problem


async def main(url):
    servers = {"peer": await settings(url, os.environ["MCP_CONFORMANCE_SCENARIO"])}
    async with Kernel({"url": "memory://", "mcp": {"servers": servers, "key": "k" * 32}}) as kernel:
        logins = kernel.mounts.services(Logins)["mcp_logins"]
        connection = kernel.mounts.services(Servers)["mcp_servers"].shared["peer"]
        for _ in range(LOGINS):
            if "quiesce mcp login" not in (problem := await use(kernel)):
                break
            async with httpx2.AsyncClient(trust_env=False) as browser:
                back = (await browser.get(await logins.start("peer", scope=None, browser="b"))).headers["location"]
            await logins.finish(back, scope=None, browser="b")
            with anyio.move_on_after(3):
                await until(lambda: not connection.problem)
    sys.exit(problem or 0)


if __name__ == "__main__":
    anyio.run(main, sys.argv[-1])
