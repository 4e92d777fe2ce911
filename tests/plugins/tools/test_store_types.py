import dataclasses
from typing import Annotated, TypedDict

import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, HttpUrl

from quiesce import InvalidInput, Turn, convert, handler
from quiesce.contracts.stores import Collection, Filter, Stores
from tests.support import kernel_with

Stars = Annotated[int, Field(le=5)]


class Site(BaseModel):
    url: HttpUrl


class AsModel(BaseModel, extra="forbid"):
    site: Site
    stars: Stars = Field(0, serialization_alias="rating")

    @pydantic.computed_field
    def good(self) -> bool:
        return self.stars > 3


@dataclasses.dataclass
class AsDataclass:
    site: Site
    stars: Stars


@pydantic.dataclasses.dataclass
class AsPydanticDataclass:
    site: Site
    stars: Stars


class AsStruct(msgspec.Struct):
    site: Site
    stars: Annotated[int, msgspec.Meta(le=5)]


class AsTypedDict(TypedDict):
    site: Site
    stars: Annotated[int, msgspec.Meta(le=5)]


@pytest.mark.parametrize("kind", [AsModel, AsDataclass, AsPydanticDataclass, AsStruct, AsTypedDict])
async def test_a_row_of_any_common_kind_is_kept_queried_and_checked(kind):
    reviews = Collection("reviews", kind)
    rows = {
        str(stars): convert({"site": {"url": f"https://{stars}.example"}, "stars": stars}, kind) for stars in (2, 4)
    }

    @handler(name="write")
    async def write(turn: Turn, stores: Stores):
        for key, row in rows.items():
            stores.open(turn, reviews).put(key, row)

    @handler(name="read")
    async def read(turn: Turn, stores: Stores):
        store = stores.open(turn, reviews)
        assert await store.scan() == rows
        spoilt = await store.get("2")
        spoilt.update(stars=9) if kind is AsTypedDict else setattr(spoilt, "stars", 9)
        with pytest.raises(InvalidInput, match="does not fit"):
            store.put("2", spoilt)
        filters = Filter("stars", ">", 3), Filter("site.url", "==", "https://2.example/")
        return [list(await store.query(each)) for each in filters]

    async with kernel_with(write, read) as kernel:
        await kernel.run("write")
        assert (await kernel.run("read")).result == [["4"], ["2"]]


def test_a_type_that_would_lose_a_value_or_a_constraint_is_refused():
    class Login(BaseModel):
        password: pydantic.SecretStr

    class Mixed(msgspec.Struct):
        stars: Stars

    for kind, cause in ((Login, "asterisks"), (Mixed, "cannot be mixed")):
        with pytest.raises(InvalidInput, match=cause):
            Collection("rows", kind)
