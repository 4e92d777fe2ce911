"""The Bot API, with its limits. The token is part of every URL, so no URL may reach a log or an error."""

import logging
from collections.abc import Iterator
from typing import Any

import anyio

from quiesce import CallError

_LONGEST = 4096  # UTF-16 code units in one message
_TRIES = 5


class Bot:
    def __init__(self, base_url: str, token: str) -> None:
        import httpx2

        self._token = token
        self._client = httpx2.AsyncClient(base_url=f"{base_url}/bot{token}/", timeout=40)
        logging.getLogger("httpx2").addFilter(self._is_harmless)

    def _is_harmless(self, record: logging.LogRecord) -> bool:
        return self._token not in record.getMessage()

    async def aclose(self) -> None:
        await self._client.aclose()
        logging.getLogger("httpx2").removeFilter(self._is_harmless)

    async def call(self, method: str, **parameters: Any) -> Any:
        import httpx2

        for _ in range(_TRIES):
            try:
                answer = (await self._client.post(method, json=parameters)).json()
            except (httpx2.HTTPError, ValueError) as error:
                raise CallError(f"Telegram did not answer {method}: {type(error).__name__}") from None
            if answer.get("ok"):
                return answer["result"]
            if answer.get("error_code") != 429:
                break
            await anyio.sleep(answer.get("parameters", {}).get("retry_after", 1))
        raise CallError(f"Telegram refused {method}: {answer.get('description')}")


def pieces(text: str) -> Iterator[str]:
    while text:
        piece = text[:_LONGEST].encode("utf-16-le")[: 2 * _LONGEST].decode("utf-16-le", errors="ignore")
        text = text[len(piece) :]
        if piece.strip():  # a blank message is refused
            yield piece
