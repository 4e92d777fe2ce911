"""The servers in other clients' files: those of Claude, Cursor, VS Code, Windsurf, Cline, Gemini, Zed and opencode."""

import json
import logging
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quiesce import Config, InvalidInput, convert
from quiesce.shared.text_files import read_text

from ._settings import Section, Server

_LARGEST = 16 << 20
_WRAPPERS = ("mcpServers", "servers", "mcp_servers", "context_servers", "mcp")
_NOT_SERVERS = ("$schema", "inputs")
_SPELLINGS = {
    "url": ("url", "serverUrl", "httpUrl", "uri"),
    "env": ("env", "environment"),
    "env_file": ("envFile",),
    "tools": ("tools", "includeTools"),
    "exclude": ("disabledTools", "excludeTools"),
    "type": ("type", "transport", "transportType"),
    **{key: (key,) for key in ("command", "args", "cwd", "headers", "oauth", "timeout")},
}
# These are for a client's own screens and prompts. Any other unknown key might be needed to connect.
_IGNORED = re.compile(
    r"[_$/].*|alwaysAllow|alwaysLoad|autoApprove|autoStart|comments?|description|dev|disabled|enabled|gallery|icon"
    r"|isActive|name|notes?|source|title|trust|version"
)
_OAUTH = {"clientId": "client_id", "clientSecret": "client_secret", "redirectUri": "redirect_uri", "issuer": "issuer"}
_VARIABLE = re.compile(r"\$\{([^{}]+)\}|\{(env:\w+)\}")
_EMPTY: tuple[Any, ...] = (None, "", [])
_SHORTEST_SECONDS, _LONGEST_SECONDS = 60, 3600  # some clients give a time-out in seconds, and most in milliseconds
logger = logging.getLogger("quiesce")


def configured(section: Section, config: Config) -> dict[str, Server]:
    """An entry that cannot be used is named, and the others load."""
    found: dict[str, Server] = {}
    for path in section.files:
        try:
            entries = dict(_entries(_parse(read_text(path, _LARGEST))))
        except InvalidInput as error:
            raise config.error("mcp", f"cannot read {path.name}: {error}") from None
        for name, entry in entries.items():
            if name in section.servers or (isinstance(entry, dict) and _is_off(entry)):
                continue
            try:
                server, unknown = _server(entry, _folders(path, config.root))
            except ValueError as error:
                logger.warning('MCP server "%s" of %s is left out: %s', name, path.name, error)
                continue
            if unknown:
                logger.warning('MCP server "%s" of %s: %s has no effect here', name, path.name, ", ".join(unknown))
            if found.get(name, server) != server:
                logger.warning('MCP server "%s" of %s replaces that of an earlier file', name, path.name)
            found[name] = server
    return found | section.servers


def _parse(text: str) -> Any:
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            import json5  # for comments and trailing commas. It is a hundred times slower.

            return json5.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"it is not JSON: {str(error).replace('<string>:', 'line ')}") from None


def _entries(content: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(content, list) and all(isinstance(each, dict) and "name" in each for each in content):
        content = {str(each["name"]): each for each in content}
    if not isinstance(content, dict) or _is_server(content):
        raise InvalidInput('it must hold servers by name, as in {"mcpServers": {"NAME": {"command": ...}}}')
    wrappers = [content[key] for key in _WRAPPERS if key in content and not _is_server(content[key])]
    for wrapper in wrappers:
        yield from _entries(wrapper or {})
    for name, entry in content.items():
        is_remark = name in _NOT_SERVERS or (isinstance(entry, str | list) and _IGNORED.fullmatch(name))
        if _is_server(entry) or not (wrappers or is_remark):
            yield name, entry


def _is_server(entry: Any) -> bool:
    keys = ("command", *_SPELLINGS["url"])
    return isinstance(entry, dict) and any(isinstance(entry.get(key), str | list) for key in keys)


def _is_off(entry: dict[str, Any]) -> bool:
    switches = [str(entry.get(key)).lower() for key in ("enabled", "isActive")]
    return "false" in switches or str(entry.get("disabled")).lower() in ("true", "1")


def _server(entry: Any, folders: dict[str, str]) -> tuple[Server, list[str]]:
    """The server, and the keys that mean nothing here."""
    if not isinstance(entry, dict):
        raise ValueError("it is not an object")
    if isinstance(entry.get("transport"), dict):
        entry = entry | {"transport": None} | entry["transport"]
    own = {ours: entry[key] for ours, keys in _SPELLINGS.items() for key in keys if entry.get(key) not in _EMPTY}
    known = {key for keys in _SPELLINGS.values() for key in keys}
    unknown = [f'"{key}"' for key in entry if key not in known and not _IGNORED.fullmatch(key)]
    kind = str(own.pop("type", "")).strip().lower()
    timeout = own.pop("timeout", None)
    if kind in ("ws", "websocket", "sdk"):
        raise ValueError(f'its type is "{kind}", and only stdio, http and sse are spoken')
    if "command" in own and "url" in own and kind:
        del own["url" if kind in ("stdio", "local") else "command"]
    oauth = own.pop("oauth", None)
    own = _as_text(own, folders)
    if "command" in own:
        own["command"], *own["args"] = _command_line(own["command"], own.get("args", []))
    if isinstance(oauth, dict):
        own["oauth"] = _oauth(_as_text(oauth, folders))
        unknown += [f'"oauth.{key}"' for key in oauth if key not in (*_OAUTH, "scope", "scopes", "callbackPort")]
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", str(timeout)):
        seconds = float(timeout) / 1000 if float(timeout) > _LONGEST_SECONDS else float(timeout)
        own["timeout"] = max(seconds, _SHORTEST_SECONDS)
    elif timeout is not None:
        unknown.append('"timeout"')
    if "tools" in own and not (isinstance(own["tools"], list) and all(isinstance(each, str) for each in own["tools"])):
        del own["tools"]  # it describes them, and chooses none
        unknown.append('"tools"')
    is_sse = kind == "sse" or (not kind and str(own.get("url")).partition("?")[0].endswith("/sse"))
    return convert(own | {"sse": is_sse}, Server), unknown


def _command_line(command: Any, args: Any) -> list[Any]:
    words = command if isinstance(command, list) else [command]
    if isinstance(command, str) and not args and not os.path.isabs(command) and not command.startswith(("$", ".")):
        words = shlex.split(command)
    words = [*words, *(shlex.split(args) if isinstance(args, str) else convert(args, list[str]))]
    if [str(word).lower().removesuffix(".exe") for word in words[:2]] == ["cmd", "/c"]:  # how Windows starts npx
        words = shlex.split(words[2]) if len(words) == 3 else words[2:]
    return words or [None]


def _oauth(theirs: dict[str, Any]) -> dict[str, Any]:
    oauth = {ours: theirs[key] for key, ours in _OAUTH.items() if key in theirs}
    scopes = theirs.get("scopes") or theirs.get("scope")
    if scopes:
        oauth["scopes"] = scopes.split() if isinstance(scopes, str) else scopes
    port = theirs.get("callbackPort")
    if port:
        oauth.setdefault("redirect_uri", f"http://localhost:{port}/callback")
    return oauth


def _folders(path: Path, root: Path) -> dict[str, str]:
    """What the clients' own variables stand for."""
    project = path.parent.parent if path.parent.name in (".vscode", ".cursor") else root
    return {
        "CLAUDE_PLUGIN_ROOT": f"${{CLAUDE_PLUGIN_ROOT:-{path.parent}}}",
        "CLAUDE_PLUGIN_DATA": f"${{CLAUDE_PLUGIN_DATA:-{root / '.quiesce' / 'mcp' / path.parent.name}}}",
        "CLAUDE_PROJECT_DIR": f"${{CLAUDE_PROJECT_DIR:-{root}}}",
        **dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(project)),
        **dict.fromkeys(("pathSeparator", "/"), os.sep),
        "workspaceFolderBasename": project.name,
        "userHome": "${HOME}",
    }


def _as_text(value: Any, folders: dict[str, str]) -> Any:
    """With each number as text, and each variable as `Secrets.expand` takes it."""

    def reference(found: re.Match[str]) -> str:
        name = (found[1] or found[2]).removeprefix("env:")
        asked = re.fullmatch(r"(?:input:|user_config\.)(.*)", name)
        if asked:  # another client would ask its user
            return "${" + re.sub(r"\W", "_", asked[1]).upper() + "}"
        return folders.get(name, f"${{{name}}}")

    if isinstance(value, dict):
        return {key: _as_text(inner, folders) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_as_text(item, folders) for item in value if item is not None]
    return _VARIABLE.sub(reference, value) if isinstance(value, str) else json.dumps(value)
