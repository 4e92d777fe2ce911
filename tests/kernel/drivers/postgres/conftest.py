from tests.postgres_servers import on_postgres, pooler, postgres_server  # noqa: F401
