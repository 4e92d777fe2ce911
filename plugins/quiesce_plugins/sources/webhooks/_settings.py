"""The `[webhooks]` section."""

import re
from typing import Annotated, Literal

import msgspec

from quiesce import check_subject

FIELD = re.compile(r"\{(headers|data)\.([^{}]+)\}")


class Hmac(msgspec.Struct):
    """`signed`, `timestamp`, `id` and `kind` are templates, with fields as `FIELD` has them."""

    header: str
    algorithm: Literal["sha1", "sha256", "sha512"] = "sha256"
    encoding: Literal["hex", "base64"] = "hex"
    prefix: str = ""
    signed: str = "{body}"
    timestamp: str | None = None
    id: str | None = None
    kind: str = ""

    def __post_init__(self) -> None:
        if self.signed.count("{body}") != 1 or "{data." in self.signed:
            raise ValueError('"signed" must hold {body} once, and may hold {headers.NAME}')
        templates = {"signed": self.signed.replace("{body}", ""), "kind": self.kind}
        for key, template in (templates | {"timestamp": self.timestamp, "id": self.id}).items():
            needs_field = key in ("timestamp", "id")
            if template and ("{" in FIELD.sub("", template) or (needs_field and not FIELD.search(template))):
                raise ValueError(f'"{key}" takes fields such as {{headers.NAME}} and {{data.KEY}}, not "{template}"')


class Route(msgspec.Struct):
    path: str
    scheme: Literal["github", "standard", "stripe", "slack", "hmac", "cloudevents"]
    secret_env: str
    subject: str
    hmac: Hmac | None = None
    headers: list[str] = []

    def __post_init__(self) -> None:
        check_subject(self.subject)
        if not self.path.startswith("/"):
            raise ValueError('"path" must start with a slash')
        if (self.scheme == "hmac") != (self.hmac is not None):
            raise ValueError('scheme = "hmac" and the table "hmac" go together')


class Section(msgspec.Struct):
    routes: list[Route]
    host: str = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 8787
    max_bytes: Annotated[int, msgspec.Meta(ge=1, le=8 << 20)] = 1 << 20
    rate: Annotated[float, msgspec.Meta(gt=0)] = 100.0

    def __post_init__(self) -> None:
        paths = [route.path for route in self.routes]
        twice = [path for path in paths if paths.count(path) > 1]
        if twice:
            raise ValueError(f'has two routes with the path "{twice[0]}"')
