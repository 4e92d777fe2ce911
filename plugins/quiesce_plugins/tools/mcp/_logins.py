"""OAuth. The SDK does the protocol, and this says whose tokens they are. It is imported when it is first needed."""

import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from quiesce import Config, InvalidInput, Kernel, suggest
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.secrets import Secrets

from ._settings import Server

if TYPE_CHECKING:
    from mcp.client import oauth

LOOPBACK = "http://127.0.0.1:0/{issuer_hash}/callback"
_NAME = "quiesce"


class ServerLogins:
    def __init__(self, kernel: Kernel, config: Config, servers: dict[str, Server], key: str, secrets: Secrets) -> None:
        self._kernel = kernel
        self._config = config
        self._servers = servers
        self._key = key
        self._secrets = secrets
        self._apps: dict[str | None, oauth.OAuthApp] = {}  # by the address of the client's metadata
        self._issuers: dict[str, str] = {}

    def auth(self, server: str, scope: str | None) -> "oauth.UserAuth":
        from ._tokens import user_of

        if server not in self._servers:
            raise InvalidInput(f'there is no MCP server "{server}".{suggest(server, self._servers)}')
        url = self._servers[server].url
        if not url:
            raise InvalidInput(f'"{server}" is a command, and only a server with a "url" has a login')
        if scope is not None and not self._servers[server].oauth.per_scope:
            raise InvalidInput(f'all scopes share the login of "{server}": set oauth.per_scope to give each its own')
        app = self._app(self._servers[server].oauth.client_metadata_url)
        return app.auth(self._secrets.expand(url), user_id=user_of(scope), account=server)

    async def start(self, server: str, *, scope: str | None, browser: str, redirect_uri: str | None = None) -> str:
        auth = self._interactive(server, scope)
        redirect_uri = self._servers[server].oauth.redirect_uri or redirect_uri
        if not redirect_uri:
            raise InvalidInput(f'set oauth.redirect_uri of "{server}" to the page that calls finish()')
        with _explained():
            challenge = await self._refusal(auth, scope)
            back = self._secrets.expand(redirect_uri)
            return (await auth.start_authorization(challenge, session_id=browser, redirect_uri=back)).url

    async def finish(self, url: str, *, scope: str | None, browser: str) -> str:
        from ._tokens import user_of

        documents = {server.oauth.client_metadata_url for server in self._servers.values()} - {None}
        with _explained():
            app = self._app(documents.pop() if documents else None)
            return str((await app.finish_authorization(url, user_id=user_of(scope), session_id=browser)).account)

    async def in_browser(self, server: str, scope: str | None) -> None:
        from mcp.client.oauth import authorize_in_browser

        auth = self._interactive(server, scope)
        with _explained():
            await authorize_in_browser(auth, await self._refusal(auth, scope))

    async def logout(self, server: str, *, scope: str | None) -> None:
        with _explained():
            await self.auth(server, scope).delete_tokens()

    async def note_refusal(self, server: str, scope: str | None, error: "oauth.AuthorizationRequiredError") -> None:
        """It says where to log in and for which permissions, which the next login needs to know."""
        if error.challenge and error.challenge.params != await self._kernel.get(_refusal_key(server, scope)):
            await self._kernel.put(_refusal_key(server, scope), error.challenge.params)

    def advice(self, server: str, scope: str | None, error: "oauth.AuthorizationRequiredError") -> str:
        command = shlex.join(["quiesce", "mcp", "login", server, *([] if scope is None else ["--scope", scope])])
        if error.reason == "no_tokens":
            return f"it needs a login: run `{command}`" + (
                ", or check its headers" * bool(self._servers[server].headers)
            )
        return f"it needs a new login ({error}): run `{command}`"

    def _interactive(self, server: str, scope: str | None) -> "oauth.UserAuth":
        with _explained():
            auth = self.auth(server, scope)
        if self._servers[server].oauth.grant == "client_credentials":
            raise InvalidInput(f'"{server}" logs in by itself, with its client credentials')
        return auth

    async def _refusal(self, auth: "oauth.UserAuth", scope: str | None) -> "oauth.Challenge | None":
        from mcp.client.oauth import Challenge

        params = await self._kernel.get(_refusal_key(str(auth.account), scope))
        return None if params is None else Challenge(server_url=auth.server_url, params=params)

    def _app(self, metadata_url: str | None) -> "oauth.OAuthApp":
        from mcp.client.oauth import OAuthApp

        from ._tokens import Steps, TokenStore

        if metadata_url not in self._apps:
            key = self._secrets.expand(self._key)
            key_file = self._config.root / ".quiesce" / "mcp.key"
            store = TokenStore(self._kernel, key, key_file, lasting=not self._config.url.startswith("memory:"))
            self._apps[metadata_url] = OAuthApp(
                _NAME, store=store, client_metadata_url=metadata_url, server_settings=self._settings, steps=Steps(store)
            )
        return self._apps[metadata_url]

    async def _settings(self, context: "oauth.AuthContext") -> "oauth.ServerSettings":
        from mcp.client import oauth

        own = self._servers[str(context.account)].oauth
        expand = self._secrets.expand
        client = None
        if own.client_id:
            client_id = expand(own.client_id)
            client = oauth.RegisteredClient(
                issuer=expand(own.issuer) if own.issuer else await self._issuer_of(context.server_url),
                client_id=client_id,
                client_secret=own.client_secret and expand(own.client_secret),
                assertion_provider=partial(_assertion, client_id, expand(own.private_key)) if own.private_key else None,
            )
        is_machine = own.grant == "client_credentials"
        return oauth.ServerSettings(
            client=client,
            issuer=own.issuer and expand(own.issuer),
            grant=oauth.client_credentials if is_machine else None,
            scopes=own.scopes or ([] if is_machine else None),
            redirect_uri=expand(own.redirect_uri or LOOPBACK),
            allow_fixed_redirect_uri=bool(own.redirect_uri),  # a registered client's is fixed
        )

    async def _issuer_of(self, url: str) -> str:
        from mcp.client.oauth import OAuthSteps, StepContext

        if url not in self._issuers:
            self._issuers[url] = (await OAuthSteps().discover(StepContext(server_url=url))).authorization_server.issuer
        return self._issuers[url]


def _refusal_key(server: str, scope: str | None) -> str:
    return f"{scope_prefix(scope)}mcp/refusals/{segment(server)}"


async def _assertion(client_id: str, private_key: str, audience: str) -> str:
    import jwt
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    is_rsa = isinstance(load_pem_private_key(private_key.encode(), None), RSAPrivateKey)
    now = int(time.time())
    claims = {"iss": client_id, "sub": client_id, "aud": audience, "iat": now, "exp": now + 60, "jti": uuid.uuid4().hex}
    return jwt.encode(claims, private_key, "RS256" if is_rsa else "ES256")


@contextmanager
def _explained() -> Iterator[None]:
    from mcp.client.oauth import OAuthError, PreRegistrationRequiredError

    try:
        yield
    except PreRegistrationRequiredError:
        raise InvalidInput("the server does not register clients: register one, and set oauth.client_id") from None
    except OAuthError as error:
        cause = f" ({error.__cause__})" if isinstance(error.__cause__, ValueError) else ""
        raise InvalidInput(f"the login failed: {error}{cause}") from None
