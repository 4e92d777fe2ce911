"""Logging a scope in to an MCP server, from an application's own pages."""

from typing import Protocol

__all__ = ["Logins"]


class Logins(Protocol):
    """`browser` names the browser's session with your application. Take neither it nor `scope` from the URL.

    Each method raises `InvalidInput` with the cause.
    """

    async def start(self, server: str, *, scope: str | None, browser: str) -> str:
        """The address to send the user to. They come back to the server's `oauth.redirect_uri`."""

    async def finish(self, url: str, *, scope: str | None, browser: str) -> str:
        """Given the whole address that they came back to, store the tokens and return the server's name."""

    async def logout(self, server: str, *, scope: str | None) -> None:
        """Forget the tokens, and revoke them where the server can."""
