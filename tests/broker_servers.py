"""Brokers on loopback. Redis, RabbitMQ and Mosquitto are real. Kafka is librdkafka's own cluster, and SQS is moto."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from quiesce.contracts.sources import Endpoint
from tests.certificates import write_certificates
from tests.nats_servers import free_port
from tests.support import missing

PASSWORD = "br0ker-word"


def program(name):
    found = shutil.which(name, path=f"/usr/lib/rabbitmq/bin:/usr/sbin:{os.environ['PATH']}")
    return found or missing(f"needs {name}")


class _Server:
    """`send` takes pairs of a key and a dict of texts. It gives each an id, where the broker lets a sender do that."""

    keeps_data = True  # through a restart
    user = None
    options = {}  # noqa: RUF012

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="quiesce-broker-"))
        self.port = free_port()
        self.url = f"{self.scheme}://127.0.0.1:{self.port}"
        self.process = None
        self.tls_port = free_port()  # where the real ones listen too, and ask for a client's certificate
        write_certificates(self.folder)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        shutil.rmtree(self.folder)

    def _run(self, *command, env=None):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, env=env, start_new_session=True
            )
        deadline = time.monotonic() + 150
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as probe:
                if self._is_ready(probe):
                    return
            assert self.process.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.05)

    def _is_ready(self, probe):
        return True

    def stop(self, number=signal.SIGKILL):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, number)
            self.process.wait()

    async def new_topic(self):
        return f"t{secrets.token_hex(4)}"

    def section(self, topic, **more):
        login = {"user": self.user, "password": PASSWORD} if self.user else {}
        return {"url": self.url, "topic": topic, "options": self.options, **login, **more}

    def endpoint(self, topic):
        return Endpoint(self.url, topic, f"quiesce-{topic}", self.user, self.user and PASSWORD, None, self.options)


class Redis(_Server):
    scheme = "redis"
    user = "default"

    def start(self):
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", "", "--requirepass", PASSWORD]
        tls = (
            f"--tls-port {self.tls_port} --tls-cert-file server.pem --tls-key-file server.key --tls-ca-cert-file ca.pem"
        )
        self._run(program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), *durable, *tls.split())

    def client(self):
        import redis.asyncio

        return redis.asyncio.Redis(host="127.0.0.1", port=self.port, password=PASSWORD, protocol=2)

    async def send(self, topic, messages):
        async with self.client() as client, client.pipeline(transaction=False) as pipeline:
            for _, data in messages:
                pipeline.xadd(topic, data)
            await pipeline.execute()


class RabbitMq(_Server):
    scheme = "amqp"
    user = "app"

    def start(self):
        config = f"listeners.tcp.1 = 127.0.0.1:{self.port}\ndefault_user = app\ndefault_pass = {PASSWORD}\n"
        config += f"""
listeners.ssl.1 = 127.0.0.1:{self.tls_port}
ssl_options.cacertfile = {self.folder}/ca.pem
ssl_options.certfile = {self.folder}/server.pem
ssl_options.keyfile = {self.folder}/server.key
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
"""
        (self.folder / "rabbitmq.conf").write_text(config + "distribution.listener.interface = 127.0.0.1\n")
        names = ("MNESIA_BASE", "LOG_BASE", "ENABLED_PLUGINS_FILE", "CONF_ENV_FILE", "PLUGINS_EXPAND_DIR")
        env = {f"RABBITMQ_{name}": str(self.folder / name.lower()) for name in names} | {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_NODENAME": f"r{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false +S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
            "ERL_EPMD_PORT": str(free_port()),
        }
        # With an epmd of its own in the same process group, since the one that it would start stays for ever.
        both = f"{program('epmd')} -address 127.0.0.1 & exec {program('rabbitmq-server')}"
        self._run("sh", "-c", both, env=env)

    def _is_ready(self, probe):
        """Its port opens before it will greet a client."""
        probe.settimeout(5)
        probe.sendall(b"AMQP\0\0\x09\x01")
        return bool(probe.recv(1))

    async def connect(self):
        import aio_pika

        return await aio_pika.connect(host="127.0.0.1", port=self.port, login="app", password=PASSWORD)

    async def new_topic(self):
        topic = await super().new_topic()
        async with await self.connect() as connection:
            await (await connection.channel()).declare_queue(topic, durable=True)
        return topic

    async def send(self, topic, messages):
        import asyncio

        import aio_pika

        async with await self.connect() as connection:
            exchange = (await connection.channel()).default_exchange
            bodies = [json.dumps(data).encode() for _, data in messages]
            made = [aio_pika.Message(body, message_id=secrets.token_hex(8), delivery_mode=2) for body in bodies]
            await asyncio.gather(*(exchange.publish(message, topic) for message in made))


class Mosquitto(_Server):
    scheme = "mqtt"
    user = "app"

    def __init__(self, *settings):
        super().__init__()
        self.settings = settings

    def start(self):
        logins = self.folder / "logins"
        subprocess.run([program("mosquitto_passwd"), "-c", "-b", logins, "app", PASSWORD], check=True)
        lines = [
            f"listener {self.port} 127.0.0.1",
            f"listener {self.tls_port} 127.0.0.1",
            "cafile ca.pem\ncertfile server.pem\nkeyfile server.key\nrequire_certificate true",
            f"password_file {logins}",
            f"persistence true\npersistence_location {self.folder}/",
            "max_queued_messages 0",
            *self.settings,
            "user root",  # or it would become one that cannot write here. For any other, this does nothing.
        ]
        (self.folder / "mosquitto.conf").write_text("\n".join(lines))
        self._run(program("mosquitto"), "-c", "mosquitto.conf")

    def stop(self, number=signal.SIGTERM):
        """By default gently, since only then does it save its messages."""
        super().stop(number)

    async def new_topic(self):
        """It keeps messages only for a session that has subscribed."""
        from quiesce_plugins.sources.brokers._mqtt import BROKER

        topic = await super().new_topic()
        async with BROKER.reader(self.endpoint(topic), {}):
            return topic

    async def send(self, topic, messages):
        from paho.mqtt import publish

        made = [(topic, json.dumps(data), 1, False) for _, data in messages]
        publish.multiple(made, "127.0.0.1", self.port, auth={"username": "app", "password": PASSWORD})


class Kafka(_Server):
    scheme = "kafka"
    keeps_data = False

    def start(self):
        from confluent_kafka import Producer

        self.producer = Producer({"test.mock.num.brokers": 1, "enable.idempotence": True, "log_level": 0})
        (broker,) = self.producer.list_topics(timeout=30).brokers.values()
        self.url = f"kafka://{broker.host}:{broker.port}"

    async def new_topic(self):
        topic = await super().new_topic()
        self.producer.list_topics(topic, timeout=30)  # which makes it, with four partitions
        return topic

    async def send(self, topic, messages):
        for key, data in messages:
            self.producer.produce(topic, json.dumps(data), key)
        assert not self.producer.flush(60)


class Sqs(_Server):
    scheme = "sqs"
    keeps_data = False
    user = "dummy-key"

    def start(self):
        import boto3

        self._run(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port))
        self.url = "sqs://eu-west-1"
        self.options = {"endpoint_url": f"http://127.0.0.1:{self.port}"}
        self.client = boto3.Session(self.user, PASSWORD, region_name="eu-west-1").client("sqs", **self.options)

    async def new_topic(self):
        topic = f"{await super().new_topic()}.fifo"
        self.client.create_queue(QueueName=topic, Attributes={"FifoQueue": "true", "VisibilityTimeout": "2"})
        return topic

    async def send(self, topic, messages):
        url = self.client.get_queue_url(QueueName=topic)["QueueUrl"]
        for start in range(0, len(messages), 10):
            entries = [
                {
                    "Id": str(number),
                    "MessageBody": json.dumps(data),
                    "MessageGroupId": key,
                    "MessageDeduplicationId": secrets.token_hex(8),
                }
                for number, (key, data) in enumerate(messages[start : start + 10])
            ]
            self.client.send_message_batch(QueueUrl=url, Entries=entries)


SERVERS = {"redis": Redis, "rabbitmq": RabbitMq, "mqtt": Mosquitto, "kafka": Kafka, "sqs": Sqs}
