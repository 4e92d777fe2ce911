import gzip
import os
import subprocess

import pytest

from quiesce import QuiesceError, Waiting
from quiesce.contracts.messages import ToolCall
from quiesce_plugins.tools.everyday._addresses import is_allowed
from tests.plugins.tools.rig import call, failure, web_server
from tests.support import kernel_with, scripted, until

OWN = {"allow_private": ["127.0.0.1"]}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def with_tools(config=None, **tools):
    return kernel_with(config={"tools": tools, **(config or {})})


async def test_none_is_mounted_until_it_is_enabled(root):
    async with with_tools(files={"root": str(root), "write": False}) as kernel:
        assert "read_file" in kernel.mounts.tools
        assert not {"write_file", "edit_file", "shell", "web_fetch", "web_search"} & kernel.mounts.tools.keys()
    with pytest.raises(QuiesceError, match="not a folder"):
        async with with_tools(files={"root": str(root / "absent")}):
            pass


async def test_files_are_written_edited_read_and_found(root):
    (root / "image").write_bytes(b"\xff two")
    os.mkfifo(root / "pipe")
    async with with_tools(files={"root": str(root)}) as kernel:
        await call(kernel, "write_file", path="a/b.txt", text="one\r\ntwo\r\ntwo\r\n")
        (root / "a/b.txt").chmod(0o700)
        assert "2 times" in await failure(kernel, "edit_file", path="a/b.txt", old="two", new="2")
        await call(kernel, "edit_file", path="a/b.txt", old="one\ntwo", new="1\n2")
        assert await call(kernel, "read_file", path="a/b.txt", start=2, lines=1) == "2\r\n"
        assert (root / "a/b.txt").stat().st_mode & 0o777 == 0o700
        assert await call(kernel, "glob", pattern="**/*.txt") == {"paths": ["a/b.txt"], "more": False}
        assert (await call(kernel, "glob", pattern="./a/*.{md,txt}"))["paths"] == ["a/b.txt"]
        assert "cannot be used" in await failure(kernel, "glob", pattern="{1..99999}")
        (root / "node_modules").mkdir()
        (root / "node_modules/x.js").touch()
        assert (await call(kernel, "glob", pattern="{a,node_modules}/*.js"))["paths"] == ["node_modules/x.js"]
        assert await call(kernel, "glob", pattern="*", limit=1) == {"paths": ["image"], "more": True}
        assert (await call(kernel, "grep", pattern="tw.$"))["matches"] == [
            {"path": "a/b.txt", "line": 3, "text": "two"}
        ]
        assert "not a regular expression" in await failure(kernel, "grep", pattern="(")
        for path, problem in [("image", "not UTF-8"), ("pipe", "not a file"), ("a", "not a file"), ("x", "No such")]:
            assert problem in await failure(kernel, "read_file", path=path)


async def test_no_path_leaves_the_root(root, tmp_path):
    (tmp_path / "outside").write_text("private")
    for name, target in {"link": "../outside", "up": "..", "dangling": "../new", "loop": "loop"}.items():
        (root / name).symlink_to(target)
    async with with_tools(files={"root": str(root)}) as kernel:
        for path in ["../outside", str(tmp_path / "outside"), "link", "up/outside", "dangling", "loop/../link"]:
            assert "outside the workspace" in await failure(kernel, "read_file", path=path)
            assert "outside the workspace" in await failure(kernel, "write_file", path=path, text="x")
        assert "closed" in await failure(kernel, "write_file", path=".git/hooks/pre-commit", text="x")
        assert "outside the workspace" in await failure(kernel, "glob", pattern="../*")
        assert (await call(kernel, "grep", pattern="private"))["matches"] == []
    assert (tmp_path / "outside").read_text() == "private" and not (tmp_path / "new").exists()


async def test_edits_in_one_reply_lose_no_update(root):
    words = [f"<{number}>" for number in range(12)]
    (root / "f").write_text(" ".join(["red blue", *words]))
    changes = [("red", "pink"), ("blue", "teal"), *((word, "x") for word in words)]
    edits = [ToolCall("", "edit_file", {"path": "f", "old": old, "new": new}) for old, new in changes]
    config = scripted(lambda request: edits if len(request.messages) == 1 else "done")
    async with with_tools(config, files={"root": str(root)}) as kernel:
        await kernel.run("agent:default", "edit")
    assert (root / "f").read_text() == "pink teal" + " x" * 12


async def test_the_shell_asks_first(root):
    async with with_tools(shell={"root": str(root)}) as kernel:
        assert isinstance(await kernel.run("call", {"tool": "shell", "args": {"command": "touch made"}}), Waiting)
    assert not (root / "made").exists()


async def test_a_command_gets_no_secret_and_leaves_no_process(root, monkeypatch):
    def gone():
        listed = subprocess.run(["ps", "-o", "stat=", "-p", (root / "pid").read_text().strip()], capture_output=True)
        return listed.stdout.strip()[:1] in (b"", b"Z")

    monkeypatch.setenv("SOME_KEY", "hunter2")
    async with with_tools({"permissions": {"allow": ["shell"]}}, shell={"root": str(root), "timeout": 2}) as kernel:
        result = await call(kernel, "shell", command="sleep 600 & echo $! >pid; echo [$SOME_KEY] >&2; exit 3")
        assert result == {"status": 3, "output": "[]\n"}
        await until(gone)
        error = await failure(kernel, "shell", command="echo begun; sleep 600 & echo $! >pid; wait")
        assert "killed after 2 s, outcome unknown" in error and "begun" in error
        await until(gone)
        assert "800000 bytes left out" in (await call(kernel, "shell", command="yes | head -c 1000000"))["output"]


def test_only_public_addresses_are_allowed():
    private = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1
        255.255.255.255 ::1 :: fe80::1%eth0 fd00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1
        ::10.0.0.1 64:ff9b::a00:1 2002:7f00:1::"""
    assert [address for address in private.split() if is_allowed(address)] == []
    assert all(map(is_allowed, ["93.184.216.34", "2606:2800:220:1::1"]))
    assert is_allowed("10.1.2.3", ["10.0.0.0/8"]) and not is_allowed("127.0.0.1", ["10.0.0.0/8"])


async def test_a_page_comes_as_its_main_text():
    article = "<p>Tides follow the moon, and twice a day the harbour fills and empties again.</p>" * 6
    html = f"<html><body><nav><a href='/'>Menu</a></nav><article>{article}</article><script>track()</script></body>"
    pages = {
        "/": (302, {"location": "page"}, ""),
        "/page": (200, {"content-type": "text/html"}, html),
        "/big": (200, {"content-encoding": "gzip"}, gzip.compress(b"a" * 10**7)),
        "/latin": (200, {"content-type": "text/plain; charset=latin-1"}, b"caf\xe9"),
        "/windows": (200, {"content-type": "text/csv"}, "café".encode("utf-16")),
        "/image": (200, {"content-type": "image/png"}, ""),
        "/loop": (302, {"location": "/loop"}, ""),
        "/gone": (404, {}, ""),
    }
    with web_server(lambda request: pages[request.path]) as url:
        async with with_tools(fetch=OWN | {"max_bytes": 5000}) as kernel:
            page = await call(kernel, "web_fetch", url=url)
            assert page["url"] == f"{url}/page" and page["text"].startswith("Tides") and "track" not in page["text"]
            big = await call(kernel, "web_fetch", url=f"{url}/big")
            assert big["truncated"] and big["text"] == "a" * 5000
            assert (await call(kernel, "web_fetch", url=f"{url}/latin"))["text"] == "café"
            assert (await call(kernel, "web_fetch", url=f"{url}/windows"))["text"] == "café"
            for path, problem in [("image", "not text"), ("loop", "redirects"), ("gone", "status 404")]:
                assert problem in await failure(kernel, "web_fetch", url=f"{url}/{path}")


async def test_a_refused_host_is_never_contacted_even_by_a_redirect(tmp_path):
    reached = []
    with (
        web_server(lambda request: reached.append(request) or (200, {}, ""), "127.0.0.2") as inner,
        web_server(lambda request: (302, {"location": inner}, "")) as outer,
    ):
        for settings, url, problem in [
            ({}, inner, "private address"),
            (OWN, outer, "127.0.0.2 has a private address"),
            ({"allow": ["127.0.0.1"], "allow_private": ["127.0.0.0/8"]}, outer, '127.0.0.2 is not in "allow"'),
            (OWN, tmp_path.as_uri(), "not an http"),
        ]:
            async with with_tools(fetch=settings) as kernel:
                assert problem in await failure(kernel, "web_fetch", url=url)
    assert not reached


@pytest.mark.parametrize("provider", ["brave", "searxng", "tavily"])
async def test_search_goes_through_the_configured_provider(provider, monkeypatch):
    def respond(request):
        assert "dummy-key" in str(request.headers) and "tides" in f"{request.path}{request.json}"
        results = {
            "results": [{"title": "T", "url": "u", "description" if provider == "brave" else "content": "s"}] * 3
        }
        return 200, {}, {"web": results} if provider == "brave" else results

    monkeypatch.setenv("SEARCH_KEY", "dummy-key")
    with web_server(respond) as url:
        async with with_tools(search={"provider": provider, "url": url, "key": "${SEARCH_KEY}"}) as kernel:
            assert await call(kernel, "web_search", query="tides", limit=1) == [
                {"title": "T", "url": "u", "snippet": "s"}
            ]
