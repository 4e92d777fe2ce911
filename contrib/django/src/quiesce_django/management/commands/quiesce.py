"""`manage.py quiesce ...`"""

import os
import sys
from argparse import ArgumentParser
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from quiesce import QuiesceError
from quiesce.cli import main

from ..._settings import config


class Command(BaseCommand):  # type: ignore[misc]
    help = "Runs a command of quiesce with Django set up. `quiesce serve` is the worker."

    def run_from_argv(self, argv: list[str]) -> None:
        """The arguments are quiesce's own, but for the two that Django has acted on by now."""
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        _, arguments = parser.parse_known_args(argv[2:])
        try:
            loaded = config()
        except (QuiesceError, ImproperlyConfigured) as error:
            self.stderr.write(str(error))
            sys.exit(2)
        for database in connections.settings.values():
            if database["OPTIONS"].get("pool"):  # or it would hand a tool a connection that has been dropped
                database["CONN_HEALTH_CHECKS"] = True
        os.environ["QUIESCE_URL"] = loaded.url
        sys.argv = ["quiesce", *arguments]
        if loaded.path:
            sys.argv[1:1] = ["--config", str(loaded.path)]
        main()

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.run_from_argv([prog_name, subcommand, "--help"])

    def handle(self, *_: Any, **__: Any) -> None:
        raise CommandError("run this from the command line. In code, use quiesce_django.client().")
