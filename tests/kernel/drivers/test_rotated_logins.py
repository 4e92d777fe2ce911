"""A ledger's password is read again for each connection."""

import os

from tests.nats_servers import Server, config_for
from tests.postgres_servers import postgres_server  # noqa: F401
from tests.support import kernel_with


async def test_on_nats(tmp_path):
    (tmp_path / "token").write_text("first")
    with Server(tmp_path / "nats", 'authorization { token: "first" }') as server:
        config = config_for(server, token_file=str(tmp_path / "token"))
        async with kernel_with(config=config, role="client") as client:
            await client.put("a", 1)
            server.kill()
            settings = server.folder / "server.conf"
            settings.write_text(settings.read_text().replace('"first"', '"second"'))
            (tmp_path / "token").write_text("second")
            server.start()
            assert await client.get("a") == 1


async def test_on_postgres(tmp_path, monkeypatch, postgres_server):  # noqa: F811
    role = f"r{os.urandom(4).hex()}"
    postgres_server.admin(f"CREATE ROLE {role} LOGIN PASSWORD 'fir/st@' IN ROLE app")
    (tmp_path / "password").write_text("fir/st@\n")
    monkeypatch.setenv("DB_PASSWORD_FILE", str(tmp_path / "password"))
    url = f"postgresql://{role}:${{DB_PASSWORD}}@127.0.0.1:{postgres_server.port}/app"
    async with kernel_with(config={"url": url, "postgres": {"schema": role}}, role="client") as client:
        await client.put("a", 1)
        postgres_server.admin(f"ALTER ROLE {role} PASSWORD 'second'")
        (tmp_path / "password").write_text("second")
        postgres_server.admin("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = %s", role)
        assert await client.get("a") == 1
