"""Each driver is given a new folder, and yields the `url` of an empty ledger."""

from contextlib import contextmanager, suppress

from tests.nats_servers import Server


@contextmanager
def sqlite(folder):
    yield f"sqlite:///{folder}/state.db"


@contextmanager
def nats(folder):
    with Server(folder / "nats", jetstream="sync_interval: always") as server:
        yield server.url


@contextmanager
def postgres(folder):
    from tests.postgres_servers import Server as PostgresServer

    with PostgresServer(synced=True) as server:
        yield server.url


DRIVERS = {"sqlite": sqlite, "nats": nats, "postgres": postgres}


def installed():
    """`make` fetches NATS, but neither PostgreSQL nor its extra."""
    with suppress(ImportError):
        from tests.postgres_servers import programs

        if programs():
            return [*DRIVERS]
    return ["sqlite", "nats"]
