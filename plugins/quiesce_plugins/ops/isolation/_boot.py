"""A guest's first lines. It is run as a script, with neither the worker's variables nor its libraries."""

import importlib.util
import json
import site
import sys


def main(fd: int, paths: list[str], environment: str | None, packages: dict[str, list[str]]) -> None:
    sys.path[:] = paths or sys.path
    if environment:
        site.addsitedir(environment)
    for name, folders in packages.items():  # the worker's own quiesce, without what is installed beside it
        spec = importlib.util.spec_from_file_location(
            name, f"{folders[0]}/__init__.py", submodule_search_locations=folders
        )
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    importlib.import_module("quiesce_plugins.ops.isolation._guest").main(fd)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
