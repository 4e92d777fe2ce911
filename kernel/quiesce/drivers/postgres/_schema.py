"""Making a deployment's schema, and bringing it up to date."""

from importlib.resources import files

import psycopg

from ..._values._errors import LedgerError
from ._link import Link, Refused, bytes_at, number_at
from ._settings import Server

# The scripts that lead to each version. Once a version is released its scripts never change.
MIGRATIONS = [("tables.sql", "ledger.sql", "bus.sql", "app.sql")]
_SETTINGS = """SET search_path = @SCHEMA@, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off"""
_OLDEST_SERVER = 14
_SURVEY = """SELECT current_setting('server_version_num')::integer / 10000, current_setting('server_encoding'),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'meta')"""
_HAS_RIGHTS = """SELECT bool_and(has_table_privilege(oid, needed)) FROM pg_class,
    unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) needed
    WHERE relnamespace = $1::text::regnamespace AND relname IN ('keys', 'records') HAVING
    has_sequence_privilege($1 || '.counter', 'SELECT') AND has_sequence_privilege($1 || '.counter', 'UPDATE')"""
_NO_RIGHT = "42501"


async def prepare(link: Link, name: str) -> str:
    """Returns the ledger's id. A schema that is up to date needs no right to create anything."""
    server = link.server
    rows = await link.run(_SURVEY, name)
    if number_at(rows, 0, 0) < _OLDEST_SERVER:
        raise LedgerError(
            f"{server.name} is version {number_at(rows, 0, 0)}, and quiesce needs {_OLDEST_SERVER} or later"
        )
    if bytes_at(rows, 0, 1) != b"UTF8":
        raise LedgerError(f"the database's encoding is {bytes_at(rows, 0, 1).decode()}: use one whose encoding is UTF8")
    if not number_at(rows, 0, 2):
        await _migrate(server, name)
    version, id = await _read_meta(link, name)
    if version < len(MIGRATIONS):
        await _migrate(server, name)
    elif version > len(MIGRATIONS):
        raise LedgerError(
            f'the schema "{name}" is at version {version}, and this quiesce knows up to {len(MIGRATIONS)}: '
            "upgrade quiesce"
        )
    return id


async def _read_meta(link: Link, name: str) -> tuple[int, str]:
    fix = f'Connect as the owner of the schema "{name}", or as a member of that role.'
    try:
        rows = await link.run(f'SELECT version, id FROM "{name}".meta')
        rights = await link.run(_HAS_RIGHTS, f'"{name}"')
    except Refused as error:
        if error.state != _NO_RIGHT:
            fix = f'The schema "{name}" holds something else, so name another as schema in [postgres].'
        raise LedgerError(f"{error}. {fix}") from None
    if not (rights.ntuples and number_at(rights, 0, 0)):
        raise LedgerError(f"this role lacks the right to change the ledger's tables. {fix}")
    return number_at(rows, 0, 0), bytes_at(rows, 0, 1).decode()


async def _migrate(server: Server, name: str) -> None:
    """In one transaction, which any other process that starts meanwhile waits for."""
    try:
        connection = await psycopg.AsyncConnection.connect(prepare_threshold=None, **server.options)
        async with connection:
            await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
            await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
            await connection.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [f"quiesce {name}"])
            found = await connection.execute("SELECT FROM pg_namespace WHERE nspname = %s", [name])
            if not found.rowcount:  # IF NOT EXISTS would need the right to create one
                await connection.execute(f'CREATE SCHEMA "{name}"')
            await connection.execute(f'SET LOCAL search_path = "{name}"')
            version = 0
            found = await connection.execute(
                "SELECT FROM pg_tables WHERE schemaname = %s AND tablename = 'meta'", [name]
            )
            if found.rowcount:
                [(version,)] = await (await connection.execute("SELECT version FROM meta")).fetchall()
            for scripts in MIGRATIONS[version:]:
                for script in scripts:
                    await connection.execute(_script(script, name))
                await connection.execute("UPDATE meta SET version = version + 1")
    except psycopg.Error as error:
        problem = f'cannot set up the schema "{name}" on {server.name}: {server.explain(error)}.'
        if error.sqlstate in (_NO_RIGHT, "3F000"):  # the second is for a schema that it may not use
            problem += f" Have an administrator run: CREATE SCHEMA {name} AUTHORIZATION the_role_in_url"
        raise LedgerError(problem) from None


def _script(file: str, name: str) -> str:
    text = (files(__package__) / "sql" / file).read_text(encoding="utf-8")
    return text.replace("@SETTINGS@ AS", f"{_SETTINGS} AS").replace("@SCHEMA@", f'"{name}"')
