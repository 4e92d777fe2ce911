import shutil

from tests.plugins.context.rig import need_the_model
from tests.support import ROOT, quiesce


def test_the_agent_finds_the_commit_message_skill_by_itself(tmp_path):
    need_the_model()
    project = shutil.copytree(ROOT / "examples/skills", tmp_path / "skills", ignore=shutil.ignore_patterns(".quiesce"))
    done = quiesce("run", "Write a commit message: the parser no longer crashes on an empty file", cwd=project)
    assert done.stdout.endswith("commit-message:\n\nfix: the parser no longer crashes on an empty file\n")
