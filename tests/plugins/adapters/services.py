"""What a `World` serves beside Chat Completions: the Responses API with its own tools, embeddings, and MCP."""

from tests.plugins.models.dialects import sse

USAGE = {
    "input_tokens": 10,
    "output_tokens": 5,
    "total_tokens": 15,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


def embeddings(body):
    vectors = [{"object": "embedding", "index": at, "embedding": [0.5, 1]} for at in range(len(body["input"]))]
    usage = {"prompt_tokens": 15, "total_tokens": 15}
    return 200, {}, {"object": "list", "model": body["model"], "data": vectors, "usage": usage}


def compacted(body):
    item = {"type": "compaction", "id": "cmp_0", "encrypted_content": f"{len(body['input'])} items"}
    return 200, {}, {"id": "r", "object": "response.compaction", "created_at": 1, "output": [item], "usage": USAGE}


def responses(body):
    """It answers a result. To anything else it searches and compacts if it may, and calls `find`."""
    at = len(body["input"])
    items = []
    if body["input"][-1].get("type") == "function_call_output":
        items.append(_message(at, "Done."))
    else:
        if body.get("context_management"):
            items.append({"type": "compaction", "id": f"cmp_{at}", "encrypted_content": "all so far"})
        items.append({"type": "reasoning", "id": f"rs_{at}", "summary": [], "encrypted_content": "thought"})
        if any(tool["type"].startswith("web_search") for tool in body["tools"]):
            items.append({"type": "web_search_call", "id": f"ws_{at}", "action": {"type": "search", "query": "shop"}})
        items.append(
            {"type": "function_call", "id": f"fc_{at}", "call_id": f"c{at}", "name": "find", "arguments": "{}"}
        )
    items = [
        item | {"status": "completed"} if item["type"] not in ("reasoning", "compaction") else item for item in items
    ]
    return _sent(body, items)


def saying(body, text, stopped_for):
    """A reply of the Responses API, which is incomplete if a reason is given."""
    item = _message(len(body["input"]), text) | {"status": "incomplete" if stopped_for else "completed"}
    if stopped_for:
        return _sent(body, [item], status="incomplete", incomplete_details={"reason": stopped_for})
    return _sent(body, [item])


def _message(at, text):
    cited = {"type": "url_citation", "url": "http://shop.test", "title": "Shop", "start_index": 0, "end_index": 4}
    content = [{"type": "output_text", "text": text, "annotations": [cited]}]
    return {"type": "message", "id": f"msg_{at}", "role": "assistant", "content": content}


def _sent(body, items, **ending):
    at = len(body["input"])
    begun = {"id": f"resp_{at}", "object": "response", "created_at": 1, "model": body["model"], "output": []}
    whole = begun | {"status": "completed", "output": items, "usage": USAGE, **ending}
    if not body.get("stream"):
        return 200, {}, whole
    events = [{"type": "response.created", "response": begun | {"status": "in_progress"}}]
    for index, item in enumerate(items):
        events += [event | {"output_index": index} for event in _events_of(item)]
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return sse([event | {"sequence_number": n} for n, event in enumerate(events)], named=True)


def _events_of(item):
    empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
    yield {"type": "response.output_item.added", "item": item | empty}
    if "arguments" in item:
        yield {"type": "response.function_call_arguments.delta", "item_id": item["id"], "delta": item["arguments"]}
    for part in item.get("content", ()):
        where = {"item_id": item["id"], "content_index": 0}
        yield {"type": "response.output_text.delta", "delta": part["text"], **where}
        [cited] = part["annotations"]
        yield {"type": "response.output_text.annotation.added", "annotation": cited, "annotation_index": 0, **where}
        yield {"type": "response.output_text.done", "text": part["text"], **where}
    yield {"type": "response.output_item.done", "item": item}


def mcp(body, effects):
    """A server with one tool, `ship`, which fails for no parcels."""
    if "id" not in body:
        return 202, {}, ""
    answer = {"error": {"code": -32601, "message": "no such method"}}
    if body["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "post", "version": "1"}}
        answer = {"result": {"protocolVersion": "2025-06-18", **about}}
    elif body["method"] == "tools/list":
        schema = {"type": "object", "properties": {"parcels": {"type": "integer"}}, "required": ["parcels"]}
        answer = {"result": {"tools": [{"name": "ship", "description": "Ship.", "inputSchema": schema}]}}
    elif body["method"] == "tools/call":
        parcels = body["params"]["arguments"]["parcels"]
        effects.append(f"ship {parcels}")
        answer = {"result": {"content": [{"type": "text", "text": f"{parcels} shipped"}], "isError": not parcels}}
    return 200, {}, {"jsonrpc": "2.0", "id": body["id"], **answer}
