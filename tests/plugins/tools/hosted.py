"""A server on the SDK as a service would host it: over HTTP, with its own OAuth, and with questions."""

import secrets
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
from mcp.server.auth import provider
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.shared.auth import OAuthToken
from mcp.shared.exceptions import UrlElicitationRequiredError
from mcp.types import ElicitRequestURLParams
from pydantic import BaseModel

from quiesce.shared.http import listening, serving


class Accounts:
    """Whoever opens the login page is `user`, and agrees. A refresh token is good once."""

    def __init__(self):
        self.user, self.refreshes = "ada", 0
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code, given = secrets.token_hex(16), params.model_dump(exclude={"state", "scopes"})
        self.codes[code] = provider.AuthorizationCode(
            code=code, scopes=[], expires_at=2**32, client_id=client.client_id, subject=self.user, **given
        )
        return provider.construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, grant):
        access, refresh = secrets.token_hex(16), secrets.token_hex(16)
        whose = {"client_id": client.client_id, "scopes": [], "subject": grant.subject, "resource": grant.resource}
        self.access[access] = provider.AccessToken(token=access, **whose)
        self.refresh[refresh] = provider.RefreshToken(token=refresh, **whose)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh.pop(refresh_token, None)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        self.refreshes += 1
        return await self.exchange_authorization_code(client, refresh_token)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        self.refresh.pop(token.token, None)
        self.access.pop(token.token, None)


class Seat(BaseModel):
    row: int
    window: bool = True


def which_seat() -> Elicit[Seat]:
    return Elicit("Which seat?", Seat)


def booking_server(done, **options):
    server = MCPServer("booking", log_level="CRITICAL", **options)

    @server.tool(structured_output=False)
    async def book(seat: Annotated[Seat, Resolve(which_seat)]) -> str:
        done.append(seat.row)
        return f"row {seat.row}, window {seat.window}"

    @server.tool(structured_output=False)
    async def hold_then_ask(context: Context) -> str:
        done.append("held")
        return (await context.elicit("Which seat?", Seat)).action

    @server.tool(structured_output=False)
    async def pay() -> str:
        if "sent to the page" not in done:
            done.append("sent to the page")
            page = ElicitRequestURLParams(message="Add a card", url="https://pay.example/1", elicitation_id="1")
            raise UrlElicitationRequiredError([page])
        return "paid"

    @server.tool(structured_output=False)
    async def who() -> str:
        return f"{get_access_token().subject} {get_access_token().token}"

    return server


@asynccontextmanager
async def hosted(done, accounts=None, sse=False):
    """Yields its address."""
    with listening("127.0.0.1", 0) as bound:
        root, options = f"http://127.0.0.1:{bound.getsockname()[1]}", {}
        if accounts:
            open_to_all = {
                "client_registration_options": ClientRegistrationOptions(enabled=True),
                "revocation_options": RevocationOptions(enabled=True),
            }
            auth = AuthSettings(
                issuer_url=root, resource_server_url=f"{root}/mcp", validate_token_resource=True, **open_to_all
            )
            options = {"auth": auth, "auth_server_provider": accounts}
        server = booking_server(done, **options)
        app = server.sse_app() if sse else server.streamable_http_app()
        async with anyio.create_task_group() if sse else server.session_manager.run(), serving(app, bound):
            yield f"{root}/sse" if sse else f"{root}/mcp"
