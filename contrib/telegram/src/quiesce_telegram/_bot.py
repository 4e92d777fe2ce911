"""The Bot API, with its limits. The token is part of every URL, so no URL may reach a log or an error."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import anyio

from quiesce import CallError, InvalidInput
from quiesce.contracts.effects import failure, leaves_doubt, was_sent
from quiesce.lowlevel import read_variable

_LONGEST = 4096  # UTF-16 code units in one message
_TRIES = 5


class Bot:
    def __init__(self, base_url: str, token: str, variable: str) -> None:
        import httpx2

        self._base_url = base_url
        self._variable = variable
        self._tokens = [token]  # a request with an earlier one may still be on its way
        self._client = httpx2.AsyncClient(base_url=f"{base_url}/bot{token}/", timeout=40)
        logging.getLogger("httpx2").addFilter(self._is_harmless)

    def _is_harmless(self, record: logging.LogRecord) -> bool:
        return not any(token in record.getMessage() for token in self._tokens)

    def _take_rotated_token(self) -> None:
        with suppress(InvalidInput):  # its file is being rewritten
            token = read_variable(self._variable)
            if token and token != self._tokens[-1]:
                self._tokens.append(token)
                self._client.base_url = f"{self._base_url}/bot{token}/"

    async def aclose(self) -> None:
        await self._client.aclose()
        logging.getLogger("httpx2").removeFilter(self._is_harmless)

    async def call(self, method: str, **parameters: Any) -> Any:
        for _ in range(_TRIES):
            answer = await self._post(method, parameters)
            if answer.get("ok"):
                return answer["result"]
            if answer.get("error_code") != 429:
                break
            await anyio.sleep(answer.get("parameters", {}).get("retry_after", 1))
        raise CallError(f"Telegram refused {method}: {answer.get('description')}")

    async def _post(self, method: str, parameters: dict[str, Any]) -> Any:
        import httpx2

        self._take_rotated_token()
        effect = "once" if method == "sendMessage" else "none"
        unanswered = f"Telegram did not answer {method}"
        try:
            response = await self._client.post(method, json=parameters)
        except httpx2.HTTPError as error:
            raise failure(f"{unanswered}: {type(error).__name__}", effect, in_doubt=was_sent(error)) from None
        in_doubt = leaves_doubt(response.status_code, response.headers)
        if not in_doubt:
            with suppress(ValueError):
                return response.json()
        raise failure(f"{unanswered}: HTTP {response.status_code}", effect, in_doubt=in_doubt or response.is_success)


def pieces(text: str) -> Iterator[str]:
    while text:
        piece = text[:_LONGEST].encode("utf-16-le")[: 2 * _LONGEST].decode("utf-16-le", errors="ignore")
        text = text[len(piece) :]
        if piece.strip():  # a blank message is refused
            yield piece
