"""Starts a PostgreSQL server in a temporary folder, two workers and the shop. Ctrl-C ends it all."""

import argparse
import os
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1]))

from tests import postgres_servers  # noqa: E402

MANAGE = [sys.executable, str(HERE / "manage.py")]


def environment_for(server: postgres_servers.Server, database: str = "app") -> dict[str, str]:
    login = {"PGUSER": "app", "PGPASSWORD": postgres_servers.PASSWORD, "PGDATABASE": database}
    address = {"PGHOST": "127.0.0.1", "PGPORT": str(server.port)}
    inherited = {name: value for name, value in os.environ.items() if name != "QUIESCE_URL"}
    return inherited | login | address | {"SHOP_SECRET": secrets.token_hex(32)}


@contextmanager
def running(environment: dict[str, str], *command: str):
    with subprocess.Popen([*MANAGE, *command], env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    if not postgres_servers.programs():
        sys.exit("This needs PostgreSQL's programs: apt install postgresql, or brew install postgresql")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        environment = environment_for(stack.enter_context(postgres_servers.Server(synced=True)))
        password = secrets.token_urlsafe(9)
        environment["DJANGO_SUPERUSER_PASSWORD"] = password
        manager = ["createsuperuser", "--noinput", "--username", "manager", "--email", "manager@example.com"]
        for command in (["migrate"], manager):
            subprocess.run([*MANAGE, *command, "--verbosity", "0"], env=environment, check=True)
        for _ in range(2):
            stack.enter_context(running(environment, "quiesce", "serve"))
        print(f"Open http://127.0.0.1:{port} and log in as manager, with the password {password}", flush=True)
        stack.enter_context(running(environment, "runserver", "--noreload", f"127.0.0.1:{port}")).wait()


if __name__ == "__main__":
    main()
