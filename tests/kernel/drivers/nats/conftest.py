from tests.nats_servers import nats_server, on_nats  # noqa: F401
