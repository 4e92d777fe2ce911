"""Web search, through a provider's JSON API."""

from typing import Annotated, Any

import anyio
import msgspec

from quiesce import CallError, tool
from quiesce.contracts.secrets import Secrets

from ._settings import Search

_URLS = {"brave": "https://api.search.brave.com/res/v1/web/search", "tavily": "https://api.tavily.com/search"}


class Hit(msgspec.Struct):
    title: str
    url: str
    snippet: str


class _Result(msgspec.Struct):
    url: str
    title: str | None = None
    content: str | None = None
    description: str | None = None


class _Answer(msgspec.Struct):
    results: list[_Result] = []
    web: "_Answer | None" = None  # Brave nests them


def search_tool(settings: Search, secrets: Secrets) -> Any:
    secrets.expand(settings.key or "")  # a missing one fails the start
    url = secrets.expand(settings.url or _URLS[settings.provider])

    def request(query: str, limit: int) -> dict[str, Any]:
        key = secrets.expand(settings.key or "")
        bearer = {"authorization": f"Bearer {key}"} if key else {}
        if settings.provider == "tavily":
            return {"method": "POST", "json": {"query": query, "max_results": limit}, "headers": bearer}
        if settings.provider == "brave":
            return {"method": "GET", "params": {"q": query, "count": limit}, "headers": {"x-subscription-token": key}}
        return {"method": "GET", "params": {"q": query, "format": "json"}, "headers": bearer}

    @tool(effect="none", meta={"external": True})
    async def web_search(
        query: Annotated[str, msgspec.Meta(min_length=1)], limit: Annotated[int, msgspec.Meta(ge=1, le=20)] = 5
    ) -> list[Hit]:
        """Search the web."""
        import httpx2

        failed = f"the search with {settings.provider} failed"
        try:
            with anyio.fail_after(settings.timeout):
                async with httpx2.AsyncClient(timeout=None, headers={"accept": "application/json"}) as client:
                    response = await client.request(url=url, **request(query, limit))
            status = response.status_code
            if status != 200:
                raise CallError(f"{failed} with status {status}", retry=status == 429 or status >= 500)
            answer = msgspec.json.decode(response.content, type=_Answer)
        except (httpx2.HTTPError, TimeoutError) as error:
            raise CallError(f"{failed}: {type(error).__name__}") from None
        except msgspec.DecodeError as error:
            raise CallError(f'{failed}: {error}. Check "url" under [tools.search].', retry=False) from None
        results = (answer.web or answer).results[:limit]
        return [Hit(each.title or "", each.url, each.content or each.description or "") for each in results]

    return web_search
