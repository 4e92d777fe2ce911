"""The `[webhooks]` section."""

from typing import Annotated, Literal

import msgspec

from quiesce import check_subject


class Route(msgspec.Struct):
    path: str
    scheme: Literal["github", "standard"]
    secret_env: str
    subject: str

    def __post_init__(self) -> None:
        check_subject(self.subject)
        if not self.path.startswith("/"):
            raise ValueError('"path" must start with a slash')


class Section(msgspec.Struct):
    routes: list[Route]
    host: str = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 8787
    max_bytes: Annotated[int, msgspec.Meta(ge=1, le=8 << 20)] = 1 << 20
    rate: Annotated[float, msgspec.Meta(gt=0)] = 100.0

    def __post_init__(self) -> None:
        paths = [route.path for route in self.routes]
        if twice := [path for path in paths if paths.count(path) > 1]:
            raise ValueError(f'has two routes with the path "{twice[0]}"')
