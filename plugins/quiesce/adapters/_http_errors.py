"""The response that an HTTP client's error carries. Handlers read it, so one from the journal needs it too."""

import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import msgspec

_LONGEST_BODY = 100_000
# Credentials, and what no longer describes the body once it is text
_LEFT_OUT = ("set-cookie", "authorization", "content-encoding", "content-length", "transfer-encoding")


class StoredResponse(msgspec.Struct):
    package: str
    status: int
    headers: dict[str, str]
    text: str
    method: str
    url: str  # without its query, and the request's headers are not kept either: both may hold a key

    def restore(self, error: Any) -> None:
        client: Any = sys.modules.get(self.package)
        if self.package in ("httpx", "httpx2") and client:
            request = client.Request(self.method, self.url)
            response = client.Response(self.status, headers=self.headers, text=self.text, request=request)
        else:  # such as that of requests
            request = SimpleNamespace(method=self.method, url=self.url)
            response = SimpleNamespace(status_code=self.status, headers=self.headers, text=self.text, request=request)
            response.url = self.url
            response.json = lambda: msgspec.json.decode(self.text)
        with suppress(AttributeError):  # a property that cannot be set
            error.response = response
            error.request = request


def store(error: Exception) -> StoredResponse | None:
    response: Any = getattr(error, "response", None)
    if not isinstance(getattr(response, "status_code", None), int):
        return None
    stored = StoredResponse(type(response).__module__.partition(".")[0], response.status_code, {}, "", "GET", "")
    with suppress(AttributeError):
        stored.headers = {name: value for name, value in response.headers.items() if name.lower() not in _LEFT_OUT}
    with suppress(AttributeError, RuntimeError):  # a stream that was never read has none
        stored.text = response.text[:_LONGEST_BODY]
    with suppress(AttributeError, RuntimeError):
        stored.method = response.request.method
        address = urlsplit(str(response.request.url))
        stored.url = f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"
    return stored
