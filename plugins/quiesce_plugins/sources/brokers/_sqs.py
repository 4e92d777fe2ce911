"""Amazon SQS. The URL is `sqs://REGION`, and the topic is a queue's name."""

import hashlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio
import boto3
from anyio.to_thread import run_sync
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from quiesce.contracts.sources import BrokerMessage, Endpoint, Outgoing, Refused

from ._pushed import text_of

_WAIT = 2
_MOST = 10  # messages in one request
_FOR_GOOD = ("InvalidMessageContents", "InvalidParameterValue")


class _Queue:
    def __init__(self, endpoint: Endpoint) -> None:
        """It blocks."""
        session = boto3.Session(endpoint.user, endpoint.password, region_name=urlsplit(endpoint.url).netloc)
        patience = Config(connect_timeout=5, read_timeout=_WAIT + 5, retries={"total_max_attempts": 2})
        authority = endpoint.tls and endpoint.tls.ca_file and str(endpoint.tls.ca_file)
        self.client = session.client("sqs", config=patience, verify=authority, **endpoint.options)
        self._url = self.client.get_queue_url(QueueName=endpoint.topic)["QueueUrl"]
        self._in_flight: list[BrokerMessage] = []
        self._is_ordered = endpoint.topic.endswith(".fifo")

    async def _ask(self, operation: Any, **parameters: Any) -> Any:
        return await run_sync(partial(operation, QueueUrl=self._url, **parameters))

    async def fetch(self, limit: int) -> list[BrokerMessage]:
        answer = await self._ask(
            self.client.receive_message,
            MaxNumberOfMessages=min(limit, _MOST),
            WaitTimeSeconds=_WAIT,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["MessageGroupId"],
        )
        self._in_flight = [*map(_message, answer.get("Messages", ()))]
        return self._in_flight

    async def acknowledge(self, messages: Sequence[BrokerMessage]) -> None:
        entries = [{"Id": str(number), "ReceiptHandle": each.receipt} for number, each in enumerate(messages)]
        answer = await self._ask(self.client.delete_message_batch, Entries=entries)
        if answer.get("Failed"):
            raise ConnectionError(f"a message could not be deleted: {answer['Failed'][0]['Code']}")
        self._in_flight = []

    async def give_back(self) -> None:
        """Or the next reader would wait for their visibility timeout."""
        for message in self._in_flight:
            await self._ask(self.client.change_message_visibility, ReceiptHandle=message.receipt, VisibilityTimeout=0)

    async def lag(self) -> int | None:
        answer = await self._ask(self.client.get_queue_attributes, AttributeNames=["ApproximateNumberOfMessages"])
        return int(answer["Attributes"]["ApproximateNumberOfMessages"])

    async def publish(self, message: Outgoing) -> None:
        attributes = {
            f"ce-{name}": {"DataType": "String", "StringValue": value} for name, value in message.attributes.items()
        }
        parameters: dict[str, Any] = {"MessageBody": message.payload.decode(), "MessageAttributes": attributes}
        if self._is_ordered:
            parameters["MessageGroupId"] = _as_token(message.key)
            parameters["MessageDeduplicationId"] = _as_token(message.attributes["id"])
        try:
            await self._ask(self.client.send_message, **parameters)
        except ClientError as error:
            if error.response["Error"]["Code"] in _FOR_GOOD:
                raise Refused(error.response["Error"]["Message"]) from None
            raise


def _message(received: dict[str, Any]) -> BrokerMessage:
    attributes = received.get("MessageAttributes", {})
    headers = {name: text_of(each.get("StringValue", each.get("BinaryValue"))) for name, each in attributes.items()}
    group = received.get("Attributes", {}).get("MessageGroupId")
    if group:
        headers["key"] = group
    return BrokerMessage(received["Body"].encode(), received["MessageId"], headers, receipt=received["ReceiptHandle"])


def _as_token(text: str) -> str:
    """SQS takes up to 128 characters of ASCII, with no space."""
    if 0 < len(text) <= 128 and all("!" <= character <= "~" for character in text):
        return text
    return hashlib.sha256(text.encode()).hexdigest()


class _Sqs:
    schemes = ("sqs",)

    @asynccontextmanager
    async def reader(self, endpoint: Endpoint, positions: Mapping[str, str]) -> AsyncIterator[_Queue]:
        queue = await run_sync(_Queue, endpoint)
        try:
            yield queue
        finally:
            with anyio.move_on_after(_WAIT, shield=True), suppress(BotoCoreError, ClientError):
                await queue.give_back()
            queue.client.close()

    @asynccontextmanager
    async def writer(self, endpoint: Endpoint) -> AsyncIterator[_Queue]:
        async with self.reader(endpoint, {}) as queue:
            yield queue


BROKER = _Sqs()
