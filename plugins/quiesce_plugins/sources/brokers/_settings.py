"""An entry of `[[sources]]` or `[[sinks]]`."""

from typing import Annotated, Any
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec

from quiesce import InvalidInput, check_subject
from quiesce.contracts.secrets import Secrets
from quiesce.contracts.sources import Endpoint, Tls
from quiesce.lowlevel import AS_WRITTEN, check_template

SINK_PREFIX = "sink:"  # of its session
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class Link(msgspec.Struct, kw_only=True):
    url: Annotated[str, AS_WRITTEN]  # `endpoint` fills these in for each connection
    topic: _Name
    subject: str
    name: _Name | None = None
    user: Annotated[str | None, AS_WRITTEN] = None
    password: Annotated[str | None, AS_WRITTEN] = None
    tls: Tls | None = None
    options: Annotated[dict[str, Any], AS_WRITTEN] = {}

    @property
    def label(self) -> str:
        return self.name or self.topic

    def endpoint(self, secrets: Secrets) -> Endpoint:
        """The login leaves the URL here, so that no client can quote it."""
        url = self._split(secrets.expand(self.url))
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

    def _split(self, text: str) -> SplitResult:
        """No error quotes the URL."""
        try:
            url = urlsplit(text.strip())
        except ValueError:
            raise InvalidInput(f'the url of "{self.label}" is not valid') from None
        if text.count("@") > url.netloc.count("@"):  # a part of the password would pass for the host, and be shown
            raise InvalidInput(
                f'the url of "{self.label}" has an "@" after its host. '
                'If the password holds "/", "?" or "#", give it as "password". Elsewhere, write "%40".'
            )
        if url.scheme and not url.netloc:  # some clients would try this machine
            raise InvalidInput(f'the url of "{self.label}" must be SCHEME://HOST')
        return url

    def group_name(self) -> str:
        return f"quiesce-{self.label}"


class SourceSection(Link, kw_only=True):
    id: str | None = None
    order: str | None = None
    order_key: str | None = None
    order_wait: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 2.0
    group: _Name | None = None
    backlog: Annotated[int, msgspec.Meta(ge=1)] = 10_000
    max_bytes: Annotated[int, msgspec.Meta(ge=1, le=4 << 20)] = 1 << 20

    def __post_init__(self) -> None:
        check_template(self.subject)
        if "{" not in self.subject:
            check_subject(self.subject)
        for name, template in {"id": self.id, "order": self.order, "order_key": self.order_key}.items():
            if template is not None:
                check_template(template)
                if "{" not in template:  # it would be the same for every message
                    raise ValueError(f'"{name}" must name a field, as in "{{data.number}}"')
        if self.order_key and not self.order:
            raise ValueError('"order_key" needs "order"')

    def group_name(self) -> str:
        return self.group or super().group_name()


class SinkSection(Link, kw_only=True):
    key: str | None = None

    def __post_init__(self) -> None:
        check_subject(self.subject, wildcards=True)
        check_template(self.key or "")
