import json

from hypothesis import given
from hypothesis import strategies as st

from quiesce import Config, Kernel
from quiesce.contracts.search import Embedder, Source
from quiesce_plugins.context.knowledge._chunks import chunks
from tests.plugins.context.rig import WordEmbedder, found, need_the_model
from tests.support import quiesce, until

GUIDE = (
    "# Guide\n\n## Refunds\n\nMoney comes back within ten days.\n\n```sh\n# no heading\n```\n\nPets\n----\nNo dogs.\n"
)


def test_passages_have_their_headings_and_lines():
    found = [(chunk.first, chunk.last, chunk.headings) for chunk in chunks(GUIDE, markdown=True)]
    assert found == [(1, 9, "Guide > Refunds"), (11, 13, "Guide > Pets")]


@given(st.lists(st.sampled_from(["", "# A", "## B", "```", "===", "text", "word " * 90, "x" * 2500]), max_size=30))
def test_no_text_is_lost_and_each_passage_is_where_it_says(lines):
    passages = chunks("\n".join(lines), markdown=True)
    assert "".join("".join(each.text.split()) for each in passages) == "".join("".join(lines).split())
    for each in passages:
        assert len(each.text) < 1200
        assert each.text.strip() in "\n".join(line.rstrip() for line in lines[each.first - 1 : each.last])


async def test_every_worker_finds_documents_and_follows_their_files(tmp_path, monkeypatch):
    def kernel_here():
        return Kernel(Config({}, path=tmp_path / "quiesce.toml"), services={Embedder: WordEmbedder()})

    (docs := tmp_path / "docs").mkdir()
    (docs / "guide.md").write_text(GUIDE)
    async with kernel_here() as kernel:

        async def finds(query, *names):
            return await found(kernel, query) == [*names]

        await kernel.mounts.services(Source)["documents"].index([docs], lambda done, total: None)
        assert (await found(kernel, "dogs"))[0] == "docs/guide.md:11-13"
        (docs / "guide.md").unlink()
        (docs / "new.txt").write_text("\nCats welcome")
        await until(lambda: finds("cats", "docs/new.txt:2-2"))
        assert await finds("dogs")
    (docs / "new.txt").unlink()
    monkeypatch.setattr("socket.gethostname", lambda: "one-that-never-had-the-files")
    async with kernel_here() as kernel:
        assert await found(kernel, "cats") == ["docs/new.txt:2-2"]


def test_the_command_indexes_reports_and_removes(tmp_path):
    need_the_model()
    (docs := tmp_path / "docs").mkdir()
    (docs / "guide.md").write_text(GUIDE)
    (docs / "latin.txt").write_bytes("caf\xe9s".encode("cp1252"))
    done = quiesce("index", "docs", cwd=tmp_path, status=1)
    assert "1 files in 2 passages" in done.stdout
    assert "docs/latin.txt: it is not UTF-8" in done.stderr and "passages: 2 of 2" in done.stderr
    hit = json.loads(quiesce("search", "can I bring my puppy?", "--json", cwd=tmp_path).stdout)[0]
    assert (hit["name"], hit["kind"]) == ("docs/guide.md:11-13", "document")
    assert "0 files" in quiesce("index", "--remove", "docs", cwd=tmp_path).stdout
    assert not [
        file for file in (tmp_path / ".quiesce/index").rglob("*.*") if file.is_file() and b"dogs" in file.read_bytes()
    ]
