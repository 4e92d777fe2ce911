import json
import zipfile
from pathlib import Path

import pytest

from quiesce import Config, Kernel, admin
from quiesce.contracts.search import Embedder, Source
from quiesce.drivers.memory import connect
from tests.plugins.command import command as command
from tests.plugins.context.rig import WordEmbedder, found, need_the_model
from tests.support import until


def write_pdf(path, *pages):
    font = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    kids = " ".join(f"{3 + 2 * at} 0 R" for at in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    for text in pages:
        drawn = f"BT /F 12 Tf 50 700 Td ({text}) Tj ET"
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] {font} /Contents {len(objects) + 2} 0 R >>"
        )
        objects.append(f"<< /Length {len(drawn)} >>\nstream\n{drawn}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    path.write_text(
        f"{body}{table}trailer\n<< /Root 1 0 R /Size {len(objects) + 1} >>\nstartxref\n{len(body)}\n%%EOF\n"
    )


def write_docx(path, heading, text):
    styled = '<w:pPr><w:pStyle w:val="Heading1"/></w:pPr>'
    body = f"<w:p>{styled}<w:r><w:t>{heading}</w:t></w:r></w:p><w:p><w:r><w:t>{text}</w:t></w:r></w:p>"
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>')


PAGE = """<html><head><meta charset="windows-1252"><style>p { color: red }</style></head>
<body><script>track()</script><h2>Hours</h2><p>The <a href="/menu">caf\xe9</a> opens at nine_sharp.</p></body></html>"""
CELLS = [
    {"cell_type": "markdown", "source": ["# Churn\n", "Subscribers leave in winter."]},
    {"cell_type": "code", "source": ["plot()"], "outputs": [{"data": {"image/png": "AAAA" * 999}}]},
]


def test_each_format_is_read_as_its_text_and_what_is_skipped_or_damaged_is_named(command):
    need_the_model()
    (docs := Path("docs")).mkdir()
    write_pdf(docs / "terms.PDF", "Welcome to the shop.", "The warranty lasts two years.")
    write_pdf(docs / "scan.pdf", "")
    write_docx(docs / "staff.docx", "Leave", "Everyone has thirty holidays.")
    (docs / "hours.html").write_bytes(PAGE.encode("cp1252"))
    (docs / "churn.ipynb").write_text(json.dumps({"cells": CELLS, "nbformat": 4}))
    for name in ("broken.docx", "broken.ipynb", "broken.pdf", "~$staff.docx", *(f"{n}.png" for n in range(12))):
        (docs / name).write_text("not what its name says")
    done = command("index", "docs", status=1)
    assert "4 files in 5 passages" in done.stdout and "files: 8 of 8" in done.stderr
    said = ["scan.pdf: it holds no text", "skipped docs/0.png: no reader", "skipped 2 more .png", "~$staff.docx"]
    said += [f"broken.{kind}: it cannot be read as a .{kind} file" for kind in ("docx", "ipynb", "pdf")]
    assert not [each for each in said if each not in done.stderr]
    for query, name, text in [
        ("warranty", "docs/terms.PDF:page 2", "The warranty lasts two years."),
        ("holidays", "docs/staff.docx:Leave", "# Leave\n\nEveryone has thirty holidays."),
        ("caf\xe9", "docs/hours.html:Hours", "## Hours\n\nThe caf\xe9 opens at nine_sharp."),
        ("winter", "docs/churn.ipynb:Churn", "# Churn\nSubscribers leave in winter.\n\n```python\nplot()\n```"),
    ]:
        hit = json.loads(command("search", query, "--json").stdout)[0]
        assert (hit["name"], hit["text"]) == (name, text)


def test_without_the_extra_a_document_is_skipped_and_the_fix_is_named(command, monkeypatch):
    monkeypatch.setattr("quiesce_plugins.context.knowledge._formats.can_convert", lambda: False)
    write_pdf(Path("terms.pdf"), "Hello")
    done = command("index", ".", status=2)
    assert "skipped terms.pdf: reading it needs an extra: pip install 'quiesce[documents]'" in done.stderr


def kernel_in(folder, embedder=None, **options):
    config = Config({"url": "memory://"}, path=folder / "quiesce.toml")
    return Kernel(config, services={Embedder: embedder or WordEmbedder()}, **options)


async def index(kernel, path, scope=None):
    return await kernel.mounts.services(Source)["documents"].index([path], lambda done, total: None, scope)


async def test_a_worker_reads_a_new_document_in_the_background(tmp_path):
    async with kernel_in(tmp_path) as kernel:
        await index(kernel, tmp_path)
        write_docx(tmp_path / "staff.docx", "Leave", "Thirty holidays.")
        assert await until(lambda: found(kernel, "holidays")) == ["staff.docx:Leave"]


async def test_a_scopes_documents_are_found_by_it_alone_embedded_once_and_erased_with_it(tmp_path):
    for name in ("all", "acme", "rival"):
        (tmp_path / f"{name}.md").write_text(f"Prices of {name}")
    async with connect(Config({"url": "memory://"})) as driver:
        async with kernel_in(tmp_path, driver=driver) as kernel:
            for name, scope in [("all", None), ("acme", "acme"), ("rival", "rival")]:
                assert not (await index(kernel, tmp_path / f"{name}.md", scope)).problems
            assert sorted(await found(kernel, "prices", "acme")) == ["acme.md:1-1", "all.md:1-1"]
            assert await found(kernel, "prices") == await found(kernel, "prices", "third") == ["all.md:1-1"]
        async with kernel_in(tmp_path, embedder := WordEmbedder(), driver=driver) as kernel:
            assert (await found(kernel, "acme", "acme"))[0] == "acme.md:1-1"
            assert not [text for text in embedder.embedded if "of acme" in text]
            await admin.erase(kernel, "acme")
            assert await found(kernel, "prices", "acme") == ["all.md:1-1"] and "acme" not in str(await kernel.scan())


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs/acme").mkdir(parents=True)
    (tmp_path / "docs/all.md").write_text("Prices for all")
    (tmp_path / "docs/acme/deal.md").write_text("Prices of the deal")
    (tmp_path / "docs/a-link.md").symlink_to("acme/deal.md")
    return tmp_path / "docs"


@pytest.mark.parametrize("order", [1, -1], ids=["the scope first", "the scope last"])
async def test_the_shared_index_leaves_out_what_a_scope_owns(docs, order):
    async with kernel_in(docs.parent) as kernel:
        for path, scope in [(docs / "acme", "acme"), (docs, None)][::order]:
            await index(kernel, path, scope)
        assert await found(kernel, "prices", "rival") == ["docs/all.md:1-1"]
        assert sorted(await found(kernel, "prices", "acme")) == ["docs/acme/deal.md:1-1", "docs/all.md:1-1"]
        assert "--scope" in (await index(kernel, docs / "acme")).skipped["docs/acme/deal.md"]


async def test_an_erased_scopes_files_are_shared_only_once_their_path_is_named(docs):
    async with kernel_in(docs.parent) as kernel:
        await index(kernel, docs / "acme", "acme")
        await admin.erase(kernel, "acme")
        await index(kernel, docs)
        assert await found(kernel, "prices") == ["docs/all.md:1-1"]
        await index(kernel, docs / "acme")
        assert "docs/acme/deal.md:1-1" in await found(kernel, "prices")


async def test_what_a_scope_indexed_with_an_earlier_release_is_left_out_too(docs):
    async with connect(Config({"url": "memory://"})) as driver:
        async with kernel_in(docs.parent, driver=driver) as kernel:
            await kernel.put("scopes/aaa/other", 1)
            await index(kernel, docs / "acme", "acme")
            for key in [*await kernel.scan("knowledge/owned"), "knowledge/owned-gathered"]:
                await kernel.delete(key)
        async with kernel_in(docs.parent, driver=driver) as kernel:
            await index(kernel, docs)
            assert await found(kernel, "prices") == ["docs/all.md:1-1"]
