"""An entry of `[[sources]]` or `[[sinks]]`."""

from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

import msgspec

from quiesce import InvalidInput, check_subject
from quiesce.contracts.secrets import Secrets
from quiesce.contracts.sources import Endpoint, Tls
from quiesce.lowlevel import check_template

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class Link(msgspec.Struct, kw_only=True):
    url: str
    topic: _Name
    subject: str
    name: _Name | None = None
    user: str | None = None
    password: str | None = None
    tls: Tls | None = None
    options: dict[str, Any] = {}

    @property
    def label(self) -> str:
        return self.name or self.topic

    def endpoint(self, secrets: Secrets) -> Endpoint:
        """The login leaves the URL here, so that no client can quote it."""
        try:
            url = urlsplit(secrets.expand(self.url))
        except ValueError:  # its message would quote the URL
            raise InvalidInput(f'the url of "{self.label}" is not valid') from None
        user = secrets.expand(self.user) if self.user else unquote(url.username or "")
        password = secrets.expand(self.password) if self.password else unquote(url.password or "")
        options = {
            key: secrets.expand(value) if isinstance(value, str) else value for key, value in self.options.items()
        }
        if self.tls:
            try:
                self.tls.context()
            except OSError as error:
                raise InvalidInput(f'cannot load the tls files of "{self.label}": {error.strerror or error}') from None
        bare = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        return Endpoint(bare, self.topic, self.group_name(), user or None, password or None, self.tls, options)

    def group_name(self) -> str:
        return f"quiesce-{self.label}"


class SourceSection(Link, kw_only=True):
    id: str | None = None
    group: _Name | None = None
    backlog: Annotated[int, msgspec.Meta(ge=1)] = 10_000
    max_bytes: Annotated[int, msgspec.Meta(ge=1, le=4 << 20)] = 1 << 20

    def __post_init__(self) -> None:
        check_template(self.subject)
        if "{" not in self.subject:
            check_subject(self.subject)
        if self.id is not None:
            check_template(self.id)
            if "{" not in self.id:  # every message but the first would be dropped
                raise ValueError('"id" must name a field, as in "{data.order}"')

    def group_name(self) -> str:
        return self.group or super().group_name()


class SinkSection(Link, kw_only=True):
    key: str | None = None

    def __post_init__(self) -> None:
        check_subject(self.subject, wildcards=True)
        check_template(self.key or "")
