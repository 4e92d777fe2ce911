"""Credentials, TLS, and servers that will not do."""

import asyncio
import base64
import binascii
import json
import os
import re
import shutil
import subprocess
from contextlib import aclosing

import anyio
import nkeys
import pytest

from quiesce import InvalidInput, Kernel, LedgerError
from quiesce.drivers.nats._connection import Connection
from tests.faulty_proxy import Proxy
from tests.nats_servers import Server, bare_client, config_for, free_port
from tests.support import missing, until


async def works(config):
    async with Kernel(config, role="client") as kernel:
        await kernel.put("k", 1)
        return await kernel.get("k") == 1


def new_nkey(kind):
    """A seed and its public key. The kind is a prefix byte: 160 for a user, 0 for an account, 112 for an operator."""
    raw = bytes([144 | kind >> 5, (kind & 31) << 3]) + os.urandom(32)
    seed = base64.b32encode(raw + binascii.crc_hqx(raw, 0).to_bytes(2, "little")).rstrip(b"=")
    return seed.decode(), nkeys.from_seed(bytearray(seed)).public_key.decode()


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer[1], "sub": subject[1], "iat": 1, "jti": "x", "name": "x", "nats": {**claims, "version": 2}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + encoded(nkeys.from_seed(bytearray(issuer[0].encode())).sign(signed))).decode()


async def test_a_token_from_a_file_or_the_environment(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("right\n")
    monkeypatch.setenv("TEST_TOKEN", "wrong-secret")
    with Server(tmp_path, 'authorization { token: "right" }') as server:
        assert await works(config_for(server, token_file=str(tmp_path / "token")))
        with pytest.raises(LedgerError, match="refused the credentials") as refusal:
            await works(config_for(server, token_env="TEST_TOKEN"))
    assert "wrong-secret" not in str(refusal.value)


async def test_a_user_who_may_not_use_the_usual_inbox_is_told_so_and_can_name_another(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_PASSWORD", "word")
    rights = 'permissions: { subscribe: ["_quiesce.>", "team.answers.>"] }'
    with Server(tmp_path, f'authorization {{ users: [{{ user: "ann", password: "word", {rights} }}] }}') as server:
        login = {"user": "ann", "password_env": "TEST_PASSWORD"}
        with pytest.raises(LedgerError, match=r'may not subscribe to "_INBOX.>".*inbox_prefix'):
            await works(config_for(server, **login))
        assert await works(config_for(server, inbox_prefix="team.answers", **login))


async def test_a_password_and_an_nkey(tmp_path, monkeypatch):
    seed, public = new_nkey(160)
    monkeypatch.setenv("TEST_PASSWORD", "sesame")
    monkeypatch.setenv("TEST_NKEY", seed)
    with Server(
        tmp_path, f'authorization {{ users: [{{user: ada, password: sesame}}, {{nkey: "{public}"}}] }}'
    ) as server:
        assert await works(config_for(server, user="ada", password_env="TEST_PASSWORD"))
        assert await works(config_for(server, nkey_env="TEST_NKEY"))
        with pytest.raises(LedgerError, match="refused the credentials") as refusal:
            await works({"url": server.url.replace("//", "//ada:guess@")})
    assert "guess" not in str(refusal.value)


async def test_a_credentials_file(tmp_path):
    operator, system, account, user = map(new_nkey, (112, 0, 0, 160))
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = {**unlimited, **dict.fromkeys(["conn", "disk_storage", "streams"], -1), "wildcards": True}
    accounts = {
        system[1]: jwt(operator, system, type="account"),
        account[1]: jwt(operator, account, type="account", limits=limits),
    }
    token = jwt(account, user, type="user", **unlimited)
    (tmp_path / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{token}\n------END NATS USER JWT------\n"
        f"\n-----BEGIN USER NKEY SEED-----\n{user[0]}\n------END USER NKEY SEED------\n"
    )
    settings = (
        f'operator: "{jwt(operator, operator, type="operator")}"\nsystem_account: "{system[1]}"\n'
        f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}"
    )
    with Server(tmp_path, settings) as server:
        assert await works(config_for(server, credentials_file=str(tmp_path / "user.creds")))


async def test_tls_with_a_private_authority_and_a_client_certificate(tmp_path):
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=t -keyout key.pem -out cert.pem"
    openssl = shutil.which("openssl") or missing("needs openssl on PATH")
    subprocess.run([openssl, *command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    with Server(tmp_path, "tls { cert_file: cert.pem, key_file: key.pem, ca_file: cert.pem, verify: true }") as server:
        url = server.url.replace("nats:", "tls:")
        assert await works({"url": url, "nats": {"tls": {"ca_file": cert, "cert_file": cert, "key_file": key}}})
        with pytest.raises(LedgerError, match=r"TLS with .* failed.*certificate"):
            await works({"url": url})
        async with Proxy(server) as proxy:
            settings = {"timeout": 3, "tls": {"ca_file": cert, "cert_file": cert, "key_file": key}}
            async with Kernel({"url": proxy.url.replace("nats:", "tls:"), "nats": settings}, role="client") as kernel:
                with proxy.black_hole(), pytest.raises(LedgerError):
                    await kernel.emit("large", "x" * (7 << 20))
                assert await kernel.get("k") == 1


async def test_a_server_that_is_unreachable_or_has_no_jetstream_is_named_as_such(tmp_path):
    with pytest.raises(LedgerError, match="is unreachable"):
        await works({"url": f"nats://127.0.0.1:{free_port()}"})
    with Server(tmp_path, jetstream=None) as server, pytest.raises(LedgerError, match="has no JetStream"):
        await works({"url": server.url})


async def test_a_server_that_is_too_old_is_named_as_such():
    async def greet_as_2_9(reader, writer):
        writer.write(b'INFO {"server_id":"old","version":"2.9.10","max_payload":1048576,"headers":true}\r\n')
        async for line in reader:
            writer.write(b"PONG\r\n" if line.startswith(b"PING") else b"")
        writer.close()

    async with await asyncio.start_server(greet_as_2_9, "127.0.0.1", 0) as server:
        with pytest.raises(LedgerError, match=r"too old: it is 2\.9\.10"):
            await works({"url": f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}"})


@pytest.mark.parametrize(("version", "warnings"), [("2.12.8", 1), ("2.14.3", 1), ("2.14.4", 0)])
async def test_a_server_that_gives_false_conflicts_is_warned_of(nats_server, caplog, version, warnings):
    def as_that_version(data):
        return re.sub(rb'^(INFO .*?"version":")[^"]+', rb"\g<1>" + version.encode(), data)

    async with Proxy(nats_server, as_that_version) as proxy:
        assert await works(config_for(proxy))
    assert caplog.text.count(f"is {version}, which refuses valid commits") == warnings


async def test_replicas_that_the_server_cannot_give_and_limits_that_would_delete_state(on_nats):
    with pytest.raises(LedgerError, match="replicas = 3"):
        await works({**on_nats, "nats": {**on_nats["nats"], "replicas": 3}})
    assert await works(on_nats)
    async with bare_client(on_nats) as client:
        name = f"QUIESCE_{on_nats['nats']['namespace']}"
        config = json.loads((await client.request(f"$JS.API.STREAM.INFO.{name}", timeout=20)).data)["config"]
        await client.request(f"$JS.API.STREAM.UPDATE.{name}", json.dumps({**config, "max_msgs": 9}).encode(), 20)
    with pytest.raises(LedgerError, match="max_msgs, which would delete state"):
        await works(on_nats)


async def test_a_stream_of_a_newer_layout_is_refused(on_nats):
    assert await works(on_nats)
    async with bare_client(on_nats) as client:
        name = f"QUIESCE_{on_nats['nats']['namespace']}"
        config = json.loads((await client.request(f"$JS.API.STREAM.INFO.{name}", timeout=20)).data)["config"]
        assert config["metadata"]["quiesce_layout"] == "1"
        config["metadata"]["quiesce_layout"] = "2"
        await client.request(f"$JS.API.STREAM.UPDATE.{name}", json.dumps(config).encode(), 20)
    with pytest.raises(LedgerError, match=r"layout 2.*upgrade"):
        await works(on_nats)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"namespace": "a.b"}, r"\[nats.namespace\]"),
        ({"replica": 3}, 'Did you mean "replicas"'),
        ({"token": "secret"}, 'has no key "token"'),
        ({"token_env": "TEST_UNSET"}, "is not set"),
        ({"nkey_file": __file__}, "not a seed"),
        ({"credentials_file": __file__ + ".absent"}, "cannot read"),
        ({"user": "ada"}, "Give both"),
        ({"tls": {"ca_file": __file__}}, "cannot load"),
    ],
)
async def test_bad_settings_are_refused(on_nats, settings, problem):
    with pytest.raises(InvalidInput, match=problem):
        await works({**on_nats, "nats": settings})


@pytest.mark.parametrize("url", ["nats://", "nats://127.0.0.1:port", "nats://127.0.0.1:1,sqlite:///x"])
async def test_a_bad_url_is_refused(url):
    with pytest.raises(InvalidInput, match="url must be"):
        await works({"url": url})


async def test_a_subscription_made_while_the_connection_reopens_hears_once(on_nats):
    connection, heard = Connection([on_nats["url"]], "here", {}, 5), []
    async with aclosing(connection), bare_client(on_nats) as other, anyio.create_task_group() as tasks:
        await connection.open()
        tasks.start_soon(connection.run)
        await (old := connection._client).close()  # as the client does when it gives up
        while connection._client is old:
            await anyio.sleep(0)
        async with connection.listen(subject := on_nats["nats"]["namespace"], lambda note: heard.append(note.data)):
            await until(lambda: connection._open)
            await connection._client.flush()
            for data in (b"first", b"last"):
                await other.publish(subject, data)
                await until(lambda data=data: data in heard)
        tasks.cancel_scope.cancel()
    assert heard == [b"first", b"last"]
