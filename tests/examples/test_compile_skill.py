import subprocess
import sys

from tests.examples.test_unattended import copy
from tests.kernel.cli.test_commands import as_json
from tests.support import quiesce


def test_a_skill_is_compiled_verified_used_edited_and_goes_stale(tmp_path):
    folder = copy("compile_skill", tmp_path)
    report = as_json("skills", "compile", "release-notes", "--out", "out", cwd=folder)
    type_error, wrong_result = report["rejected"]
    assert 'line 7: Unknown key "title"' in type_error and "(breaking)" in wrong_result
    assert report["provenance"]["unreached"] == ["line 4: `not hashes` is true"]
    assert not (folder / "RELEASES.md").exists()
    savings = report["savings"]
    assert savings["compiled_tokens"] < 0.05 * savings["interpreted_tokens"] and savings["determinism"] > 0.8

    notes = as_json("call", "release_notes", '{"since": "v1.0", "version": "v1.2"}', cwd=folder)
    assert notes.startswith("# v1.2: Export to csv\n") and (folder / "RELEASES.md").read_text() == notes + "\n\n"
    quiesce("skills", "verify", "out", cwd=folder)

    program, config = folder / "out/program.py", folder / "quiesce.toml"
    program.write_bytes(b"\xef\xbb\xbf" + program.read_bytes().replace(b'f"- ', b'f"* ').replace(b"\n", b"\r\n"))
    assert "it calls publish" in quiesce("skills", "verify", "out", cwd=folder, status=1).stdout
    config.write_text(config.read_text().replace('"./git_tools.py"', '"./git_tools.py", "./out"'))
    assert "\n* fix" in as_json("call", "release_notes", '{"since": "v1.2", "version": "v1.3"}', cwd=folder)

    with (folder / "skills/release-notes/SKILL.md").open("a") as skill:
        skill.write("7. Say thanks.\n")
    assert "has changed" in as_json("skills", "compiled", cwd=folder)[0]["stale"]
    assert "no tool" in quiesce("call", "release_notes", cwd=folder, status=2).stderr


def test_the_measuring_command_counts_right_outcomes(tmp_path):
    done = subprocess.run(
        [sys.executable, "measure.py", "default"], cwd=copy("compile_skill", tmp_path), capture_output=True, text=True
    )
    assert "release-notes: compiled at attempt 3" in done.stdout and done.stdout.endswith("2 of 3 right\n")
