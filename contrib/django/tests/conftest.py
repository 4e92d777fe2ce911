from tests.conftest import _no_outside_settings as _no_outside_settings
from tests.conftest import anyio_backend as anyio_backend
from tests.postgres_servers import postgres_server as postgres_server
