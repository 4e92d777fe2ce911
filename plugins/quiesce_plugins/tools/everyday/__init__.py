"""Files, a shell and the web. Each is mounted only if the config has its section under `[tools]`."""

import msgspec

from quiesce import Config, Plugin, lifespan, settings
from quiesce.contracts.secrets import Secrets

from ._settings import Section


@settings(top_level=True)
class Settings(msgspec.Struct):
    tools: Section = msgspec.field(default_factory=Section)


@lifespan
def mount_tools(plugin: Plugin, config: Config, own: Settings, secrets: Secrets) -> None:
    section = own.tools
    tools = []
    for name, rooted in (("files", section.files), ("shell", section.shell)):
        if rooted and not (rooted.root or config.root).is_dir():
            raise config.error(f"tools.{name}", f"has the root {rooted.root}, which is not a folder")
    if section.files:
        from ._files import file_tools

        tools += file_tools(section.files, config)
    if section.shell:
        from ._shell import shell_tool

        tools.append(shell_tool(section.shell, section.shell.root or config.root, secrets))
    if section.fetch:
        from ._fetch import fetch_tool

        tools.append(fetch_tool(section.fetch))
    if section.search:
        from ._search import search_tool

        tools.append(search_tool(section.search, secrets))
    for tool in tools:
        plugin.mount(tool)
