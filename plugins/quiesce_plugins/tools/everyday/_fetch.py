"""Fetching a page. Every hop is checked, and the connection goes to the very address that was checked."""

import re
import socket
import zlib
from contextlib import aclosing, suppress
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import anyio
import anyio.to_thread
import msgspec

from quiesce import CallError, Denied, PluginError, Turn, tool
from quiesce.contracts.messages import Image
from quiesce.lowlevel import decode_text
from quiesce.shared.documents import document, document_type

from ._addresses import is_allowed
from ._documents import for_a_model
from ._settings import Fetch

if TYPE_CHECKING:
    from httpx2 import URL, AsyncClient, Response

_MOST_REDIRECTS = 5
_TEXT = re.compile(r"^$|^text/|json|xml|javascript|yaml|toml")


class Page(msgspec.Struct):
    url: str
    text: str
    truncated: bool


def fetch_tool(settings: Fetch) -> Any:
    if not find_spec("trafilatura"):
        raise PluginError("[tools.fetch] needs an extra: pip install 'quiesce[web]'")

    @tool(effect="none", meta={"external": True})
    async def web_fetch(turn: Turn, url: str) -> Page:
        """Fetch a web page, and get its main text as Markdown. A PDF, or other text such as JSON, comes as it is."""
        import httpx2

        try:
            with anyio.fail_after(settings.timeout):
                found = await _follow(httpx2.URL(url), settings)
            return cast(Page, for_a_model(turn, found)) if isinstance(found, Image) else found
        except TimeoutError:
            raise CallError(f"{url} took longer than {settings.timeout:g} s", code="timeout") from None
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise CallError(f"{url} is not a web address: {error}", code="invalid", retry=False) from None
        except (httpx2.HTTPError, OSError, zlib.error) as error:
            raise CallError(f"{url} could not be fetched: {str(error) or type(error).__name__}") from None

    return web_fetch


async def _follow(url: "URL", settings: Fetch) -> Page | Image:
    import httpx2

    for _ in range(_MOST_REDIRECTS + 1):
        addresses = await _checked_addresses(url, settings)
        # A proxy would resolve the name again, and a shared client would carry cookies from one host to the next.
        async with (
            httpx2.AsyncClient(trust_env=False, timeout=httpx2.Timeout(None, connect=10)) as client,
            aclosing(await _get(client, url, addresses)) as response,
        ):
            if not response.has_redirect_location:
                return await _page(url, response, settings.max_bytes)
            url = url.join(response.headers["location"])
    raise CallError(f"{url} is more than {_MOST_REDIRECTS} redirects away", retry=False)


async def _checked_addresses(url: "URL", settings: Fetch) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise Denied(f"{url} is not an http:// or https:// address")
    names = url.raw_host.decode().lower().rstrip("."), url.host.lower().rstrip(".")
    if not any(fnmatchcase(name, pattern.lower()) for name in names for pattern in settings.allow):
        raise Denied(f'{url.host} is not in "allow" under [tools.fetch]')
    found = await anyio.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(each[4][0]) for each in found))
    if not addresses or not all(is_allowed(address, settings.allow_private) for address in addresses):
        raise Denied(f'{url.host} has a private address that is not in "allow_private" under [tools.fetch]')
    return addresses


async def _get(client: "AsyncClient", url: "URL", addresses: list[str]) -> "Response":
    from httpx2 import ConnectError, ConnectTimeout

    async def send(address: str) -> "Response":
        headers = {"host": url.netloc.decode(), "user-agent": "quiesce", "accept-encoding": "gzip"}
        extensions = {"sni_hostname": url.raw_host.decode()}
        request = client.build_request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
        return await client.send(request, stream=True)

    for address in addresses[:-1]:
        with suppress(ConnectError, ConnectTimeout):
            return await send(address)
    return await send(addresses[-1])


async def _page(url: "URL", response: "Response", most: int) -> Page | Image:
    if not response.is_success:
        status = response.status_code
        raise CallError(f"{url} answered with status {status}", retry=status == 429 or status >= 500)
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    media_type = document_type(url.path, kind)
    if not (media_type or _TEXT.search(kind)):
        raise CallError(f"{url} is {kind}, which is not text", retry=False)
    # Unpacked here, with a limit, since a small body can unpack to gigabytes.
    packed = response.headers.get("content-encoding", "").lower() == "gzip"
    body = bytearray()
    unpacker = zlib.decompressobj(wbits=31)
    async for chunk in response.aiter_raw():
        body += unpacker.decompress(chunk, most + 1 - len(body)) if packed else chunk
        if len(body) > most or unpacker.eof:
            break
    if media_type and len(body) > most:
        raise CallError(f'{url} is a document of more than "max_bytes" ({most:,}), and half is of no use', retry=False)
    if media_type:
        return document(bytes(body), media_type, url.path)
    data = bytes(body[:most])
    text = None
    with suppress(LookupError):
        text = data.decode(response.charset_encoding, "replace") if response.charset_encoding else None
    if "html" in kind:
        text = await anyio.to_thread.run_sync(_main_text, text or data, abandon_on_cancel=True)
    return Page(str(url), decode_text(data, "replace") if text is None else text, len(body) > most)


def _main_text(html: str | bytes) -> str:
    import trafilatura

    main = trafilatura.extract(html, output_format="markdown", include_links=True, include_comments=False)
    return str(main or trafilatura.html2txt(html))
