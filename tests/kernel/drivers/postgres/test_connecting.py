"""Setting up, and each reason for which that can fail."""

import json
import secrets

import anyio
import pytest

from quiesce import Config, InvalidInput, Kernel, LedgerError
from quiesce.drivers.postgres import _schema, connect
from tests.nats_servers import free_port
from tests.postgres_servers import PASSWORD, config_for, query
from tests.support import quiesce


async def refusal(config, kind=LedgerError):
    with pytest.raises(kind) as raised:
        async with Kernel(config, role="client"):
            pass
    assert "s3cret" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def stranger(postgres_server):
    """A role that may connect, and no more. Gives its name and a config."""
    role = f"r{secrets.token_hex(4)}"
    postgres_server.admin(f"CREATE ROLE {role} LOGIN")
    return role, config_for(postgres_server) | {"url": postgres_server.url.replace("app:", f"{role}:")}


async def test_an_unreachable_server_and_a_refused_login_are_named(postgres_server):
    url = postgres_server.url
    assert "Connection refused" in await refusal({"url": url.replace(str(postgres_server.port), str(free_port()))})
    assert "password authentication failed" in await refusal({"url": url.replace(PASSWORD, "s3cret-other")})
    assert 'database "apps" does not exist' in await refusal({"url": url + "s"})


@pytest.mark.parametrize("password", ["s3cret%zz", "x@s3cret", "s3cret/x", "x/s3cret", "12/s3cret"])
async def test_a_password_that_breaks_the_url_is_not_quoted(postgres_server, password):
    assert "%40" in await refusal({"url": postgres_server.url.replace(PASSWORD, password)}, InvalidInput)


@pytest.mark.parametrize("schema", ['a"; DROP TABLE x', "Upper", "pg_x", "", "a\n"])
async def test_a_schema_must_have_a_plain_name(postgres_server, schema):
    assert "postgres.schema" in await refusal(config_for(postgres_server, schema=schema), InvalidInput)


async def test_a_role_that_may_not_create_a_schema_is_told_what_to_ask_for(postgres_server, stranger):
    role, config = stranger
    assert "permission denied for database app. Have an administrator run: CREATE SCHEMA" in await refusal(config)
    in_app = postgres_server.url.replace("app:", "admin:")
    query(in_app, f"CREATE SCHEMA {config['postgres']['schema']} AUTHORIZATION {role}")
    async with Kernel(config, role="client") as kernel:
        await kernel.put("k", 1)


async def test_a_role_with_no_right_to_the_tables_is_refused(postgres_server, stranger):
    role, config = stranger
    schema = config["postgres"]["schema"]
    async with connect(Config(config | {"url": postgres_server.url})):
        pass
    assert "permission denied for schema" in await refusal(config)
    query(postgres_server.url, f"GRANT USAGE ON SCHEMA {schema} TO {role}")
    query(postgres_server.url, f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role}")
    assert "lacks the right" in await refusal(config)


async def test_a_schema_is_migrated_and_then_refused_by_the_earlier_release(on_postgres, monkeypatch):
    async with Kernel(on_postgres, role="client") as kernel:
        await kernel.put("k", 1)
    with monkeypatch.context() as patch:
        patch.setattr(_schema, "MIGRATIONS", [*_schema.MIGRATIONS, ("next",)])
        patch.setattr(_schema, "_script", lambda *_: "ALTER TABLE lanes ADD later integer")
        for _ in range(2):
            async with Kernel(on_postgres, role="client") as kernel:
                assert await kernel.get("k") == 1
    assert "at version 2, and this quiesce knows up to 1: upgrade quiesce" in await refusal(on_postgres)


async def test_a_schema_with_tables_of_its_own_is_left_alone(on_postgres):
    schema = on_postgres["postgres"]["schema"]
    query(on_postgres["url"], f"CREATE SCHEMA {schema} CREATE TABLE keys (door text)")
    assert '"keys" already exists' in await refusal(on_postgres)
    assert query(on_postgres["url"], "SELECT tablename FROM pg_tables WHERE schemaname = %s", schema) == [("keys",)]


async def test_processes_that_start_at_once_share_one_schema_and_deployments_share_nothing(postgres_server):
    async def add(config):
        async def change(state):
            state.add("starts")

        async with Kernel(config, role="client") as kernel:
            await kernel.transact(change)

    first, second = config_for(postgres_server), config_for(postgres_server)
    async with anyio.create_task_group() as tasks:
        for config in (first, first, first, second):
            tasks.start_soon(add, config)
    async with Kernel(first, role="client") as one, Kernel(second, role="client") as other:
        assert (await one.get("starts"), await other.get("starts")) == (3, 1)


def test_the_doctor_checks_the_server_and_shows_no_password(postgres_server, tmp_path):
    (tmp_path / "quiesce.toml").write_text('[models.default]\nbackend = "scripted"\n[postgres]\nschema = "doctor"')
    url = f"postgresql://app@127.0.0.1:{postgres_server.port}/app?password="
    for password, status, expected in ((PASSWORD, 0, "/app"), ("s3cret-other", 1, "authentication failed")):
        printed = quiesce("doctor", "--json", cwd=tmp_path, env={"QUIESCE_URL": url + password}, status=status).stdout
        assert "s3cret" not in printed and "SQLite" not in printed
        assert any(expected in finding["detail"] for finding in json.loads(printed))


async def test_a_parameter_of_another_library_is_named_as_the_cause(postgres_server):
    assert "only libpq's parameters" in await refusal({"url": f"{postgres_server.url}?pgbouncer=true"}, InvalidInput)
