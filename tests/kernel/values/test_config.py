from pathlib import Path

import msgspec
import pytest

from quiesce import Config, InvalidInput, Kernel, QuiesceError, lifespan, settings
from tests.support import plugin


@settings
class Files(msgspec.Struct):
    folder: Path | None = None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[agents.triage]\ninstruction = "x"',
            '[agents.triage] has no key "instruction". Did you mean "instructions"?',
        ),
        ("[agent.triage]", 'there is no key "agent". Did you mean "agents"?'),
        ("[agents.a]\n[agents.b]\nmax_steps = 0", "[agents.b.max_steps] Expected `int` >= 1"),
        ("[worker]\nconcurency = 2", 'Did you mean "concurrency"?'),
        ('[models.default]\nbackend = "antropic"', '[models.default] has the backend "antropic"'),
        ('[models.default]\nbackend = "scripted"\nstep = []', '[models.default] has no key "step"'),
        ('[[triggers]]\nsubject = "a"\nagent = "nobody"', 'names the agent "nobody"'),
        ('[[triggers]]\nsubject = "a"\nprompt = "{issue.title}"', "must start with data"),
        ('[[triggers]]\nagent = "default"', "missing required field `subject`"),
        ("[plugin.tset]", 'Did you mean "test"?'),
        ("[plugin.test]\nfodler = 'x'", '[plugin.test] has no key "fodler"'),
        ('plugins = ["./gone.py"]', 'there is no plugin "./gone.py"'),
        ('plugins = "x.py"', "[plugins] Expected `array`"),
        ('url = "mysql://user:secret@db"', "url must start with one of"),
        ("url = ", "not valid TOML"),
    ],
)
async def test_a_mistake_is_named(tmp_path, text, message):
    (file := tmp_path / "quiesce.toml").write_text(text)
    with pytest.raises(QuiesceError) as refused:
        async with Kernel(Config.load(file), plugins=[plugin(Files)]):
            pass
    assert message in str(refused.value) and "secret" not in str(refused.value)


async def test_paths_are_relative_to_the_file_however_it_was_saved(tmp_path):
    seen = []

    @lifespan
    def start(files: Files):
        seen.append(files.folder)

    (file := tmp_path / "other.toml").write_bytes('\ufeff[plugin.test]\r\nfolder = "données"\r\n'.encode())
    async with Kernel(Config.load(file), plugins=[plugin(Files, start)]):
        assert seen == [tmp_path / "données"] and (tmp_path / ".quiesce/state.db").exists()


def test_the_environment_overrides_the_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUIESCE_URL", "memory://")
    assert Config.load().url == "memory://"


async def test_a_table_in_place_of_a_list_shows_the_double_brackets():
    with pytest.raises(InvalidInput, match=r"Write each entry as \[\[triggers\]\]"):
        async with Kernel({"url": "memory://", "triggers": {"subject": "a"}}):
            pass
