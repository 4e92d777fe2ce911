"""A small MCP server over stdio, written from the protocol and not on the SDK, which misbehaves on request."""

import json
import os
import sys
import time


def tool(name, schema=None, **hints):
    return {"name": name, "inputSchema": schema or {"type": "object"}, "annotations": hints}


URL = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
TOOLS = [
    tool("fetch-page", URL, readOnlyHint=True),
    tool("fetch_page", idempotentHint=True),
    tool("größe ändern"),
    tool("broken", {"type": "object", "properties": {"a": {"type": "text"}}}),
    *map(tool, ["die", "hang", "grow", "refuse", "env", "pid", "report"]),
]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name):
    if name == "die":
        os._exit(7)
    if name == "hang":
        time.sleep(600)
    if name == "grow":
        TOOLS.append(tool("grown"))
        send(method="notifications/tools/list_changed")
    if name == "report":
        blob = {"uri": "file:///a/Q3%20report.PDF", "mimeType": "application/pdf", "blob": "JVBERi0xLjQK/yByZXBvcnQ="}
        return {"content": [{"type": "resource", "resource": blob}]}
    text = {"env": f"{os.environ.get('GIVEN')} {os.environ.get('UNRELATED')}", "pid": str(os.getpid())}.get(name, name)
    return {"content": [{"type": "text", "text": text}], "isError": name == "refuse"}


print("a banner that is not JSON", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    method, params = request["method"], request.get("params") or {}
    if method == "initialize":
        about = {"capabilities": {"tools": {"listChanged": True}}, "serverInfo": {"name": "up", "version": "1"}}
        send(id=request["id"], result={"protocolVersion": "2025-06-18", **about})
    elif method == "tools/list":
        page = {"tools": TOOLS[3:]} if params.get("cursor") else {"tools": TOOLS[:3], "nextCursor": "rest"}
        send(id=request["id"], result=page)
    elif method == "tools/call":
        send(id=request["id"], result=call(params["name"]))
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "no such method"})
