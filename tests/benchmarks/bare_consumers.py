"""The makers' clients alone, at their best: each reads in batches, decodes, acknowledges and stores nothing.

Each yields the size of a batch once it is done with it.
"""

import asyncio
import json
import sqlite3
import tempfile
from contextlib import aclosing, closing

from tests.broker_servers import PASSWORD

BATCH = 500


async def redis(server, topic):
    after = "0-0"
    async with server.client() as client:
        while True:
            ((_, entries),) = await client.xread({topic: after}, count=BATCH, block=0)
            for _, fields in entries:
                assert {name.decode(): value.decode() for name, value in fields.items()}
            after = entries[-1][0]
            yield len(entries)


async def _all_that_have_come(queue):
    first = await queue.get()
    return [first, *(queue.get_nowait() for _ in range(min(queue.qsize(), BATCH - 1)))]


async def rabbitmq(server, topic):
    come = asyncio.Queue()
    async with await server.connect() as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=2 * BATCH)
        await (await channel.get_queue(topic)).consume(come.put)
        while True:
            messages = await _all_that_have_come(come)
            for message in messages:
                json.loads(message.body)
            await messages[-1].ack(multiple=True)
            yield len(messages)


async def mqtt(server, topic):
    from paho.mqtt import client as paho

    come = []
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, server.endpoint(topic).group, protocol=paho.MQTTv5)
    client.username_pw_set(server.user, PASSWORD)
    client.on_message = lambda _, __, message: come.append(json.loads(message.payload))
    client.connect("127.0.0.1", server.port, clean_start=False)
    try:
        while True:
            client.loop()
            yield len(come)
            come.clear()
    finally:
        client.disconnect()


async def kafka(server, topic, store=lambda records: None):
    from confluent_kafka import Consumer

    servers = server.url.removeprefix("kafka://")
    consumer = Consumer({"bootstrap.servers": servers, "group.id": topic, "auto.offset.reset": "earliest"})
    consumer.subscribe([topic])
    try:
        while True:
            records = consumer.consume(BATCH, 0.01)
            for record in records:
                json.loads(record.value())
            store(records)
            yield len(records)
    finally:
        consumer.close()


async def kafka_into_sqlite(server, topic):
    """The least that a durable intake can cost: each batch is also inserted, as it is, and synced."""
    with tempfile.TemporaryDirectory() as folder, closing(sqlite3.connect(f"{folder}/db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE messages (value)")

        def store(records):
            with db:
                db.executemany("INSERT INTO messages VALUES (?)", [(record.value(),) for record in records])

        async with aclosing(kafka(server, topic, store)) as batches:
            async for size in batches:
                yield size


async def sqs(server, topic):
    url = server.client.get_queue_url(QueueName=topic)["QueueUrl"]
    while True:
        messages = server.client.receive_message(QueueUrl=url, MaxNumberOfMessages=10)["Messages"]
        for message in messages:
            json.loads(message["Body"])
        entries = [{"Id": each["MessageId"], "ReceiptHandle": each["ReceiptHandle"]} for each in messages]
        server.client.delete_message_batch(QueueUrl=url, Entries=entries)
        yield len(messages)
