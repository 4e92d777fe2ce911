"""Against the MCP project's reference servers."""

import os
import re
import subprocess
import sys

from quiesce.chat import Desk
from tests.plugins.tools.rig import PEERS, call, failure, need_peers
from tests.support import ROOT, kernel_with


async def test_their_tools_resources_and_prompts_are_usable(tmp_path, caplog):
    need_peers()
    servers = {
        "all": {"command": "node", "args": [f"{PEERS}/server-everything/dist/index.js"], "start_timeout": 60},
        "fs": {
            "command": "node",
            "args": [f"{PEERS}/server-filesystem/dist/index.js", str(tmp_path)],
            "start_timeout": 60,
        },
    }
    async with kernel_with(config={"mcp": {"servers": servers}}) as kernel:
        assert "left out" not in caplog.text
        assert kernel.mounts.tools["fs_read_text_file"].effect == "none"
        await call(kernel, "fs_write_file", path=str(tmp_path / "a"), content="hello")
        code = f"await all_echo(message=(await fs_read_text_file(path='{tmp_path}/a'))['content'])"
        assert await call(kernel, "compose", code=code) == "Echo: hello"
        assert 'MCP server "fs" reports' in await failure(kernel, "fs_read_text_file", path=str(tmp_path / "absent"))
        assert "image" in [block["type"] for block in await call(kernel, "all_get-tiny-image")]
        resources = await call(kernel, "all_list_resources")
        assert any("uriTemplate" in each for each in resources)
        assert (await call(kernel, "all_read_resource", uri=resources[0]["uri"])).startswith("#")
        assert "args-prompt" in [prompt["name"] for prompt in await call(kernel, "all_list_prompts")]
        [message] = await call(kernel, "all_get_prompt", name="args-prompt", arguments={"city": "Oslo"})
        assert "Oslo" in message["content"]
        asking = {"handler": "call", "data": {"tool": "all_trigger-elicitation-request"}, "id": "asking"}
        await kernel.run(**asking)
        [question] = await Desk(kernel).pending()
        await Desk(kernel).answer(question.id, True, by="ada", answer="Ada Lovelace")
        assert "Name: Ada Lovelace" in (await kernel.run(**asking, through_waits=True)).result


def test_the_gateway_example_sends_a_smaller_list_and_still_finds_and_calls_a_tool():
    need_peers()
    script, env = ROOT / "examples/mcp_gateway/compare.py", os.environ | {"QUIESCE_URL": "memory://"}
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    direct, gateway = (int(size.replace(",", "")) for size in re.findall(r"tools, ([\d,]+) bytes", done.stdout))
    assert gateway * 5 < direct and "everything_get_sum" in done.stdout and "is 42" in done.stdout
