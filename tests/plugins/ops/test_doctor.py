import json

from tests.nats_servers import free_port
from tests.support import quiesce


def problems(folder, config, status=1, **env):
    (folder / "quiesce.toml").write_text(config)
    findings = json.loads(quiesce("doctor", "--json", cwd=folder, status=status, env=env).stdout)
    assert all(finding["fix"] for finding in findings if finding["status"] != "ok")
    assert "sk-dummy" not in str(findings)
    return {finding["check"]: finding["detail"] for finding in findings if finding["status"] == "problem"}


def test_a_sound_project_passes(tmp_path):
    config = '[models.default]\nbackend = "anthropic"\napi_key_env = "SHOP_KEY"'
    assert problems(tmp_path, config, 0, SHOP_KEY="sk-dummy") == {}


def test_a_new_project_passes_without_the_key_of_a_model_that_it_does_not_use(tmp_path):
    quiesce("init", cwd=tmp_path)
    assert "fix:" in quiesce("doctor", cwd=tmp_path, env={"ANTHROPIC_API_KEY": ""}).stdout


def test_a_config_that_does_not_parse_is_named(tmp_path):
    assert "not valid TOML" in problems(tmp_path, "url = ")["config"]


def test_one_run_finds_a_missing_key_a_damaged_ledger_and_a_broken_plugin(tmp_path):
    (tmp_path / "state.db").write_text("not a database" * 100)
    (tmp_path / "shop.py").write_text("import nothing_by_this_name")
    model = '[models.main]\nbackend = "openai"\nmodel = "m"\napi_key_env = "SHOP"'
    found = problems(tmp_path, f'url = "sqlite:///state.db"\nplugins = ["shop.py"]\n{model}', SHOP="")
    assert "SHOP is not set" in found["keys"]
    assert "state.db" in found["ledger"]
    assert "nothing_by_this_name" in found["plugins"]


MISSPELT = """
[models.default]
backend = "scripted"
[agents.intern]
model = "defualt"
[permissions]
deny = ["single_tunr", "mounted_elsewhere", "comp*"]
[permissions.agents.inturn]
deny = ["*"]
[budgets.agents.interm]
calls = 1
[budgets.agents.intern]
calls = 1
[plugin.children.agents]
nobody = "Helps."
[[triggers]]
subject = "tidy"
handler = "compcat"
"""


def test_misspelt_names_are_warned_of_by_the_doctor_and_by_a_worker(tmp_path):
    (tmp_path / "quiesce.toml").write_text(MISSPELT)
    findings = json.loads(quiesce("doctor", "--json", cwd=tmp_path).stdout)
    warned = sorted(each["detail"] for each in findings if (each["check"], each["status"]) == ("plugins", "warning"))
    assert [text.removeprefix("quiesce.toml: ") for text in warned] == [
        '[agents.intern] names the model "defualt", which is not in [models]. Did you mean "default"?',
        '[budgets.agents] names the agent "interm", which is not defined here. Did you mean "intern"?',
        '[permissions.agents] names the agent "inturn", which is not defined here. Did you mean "intern"?',
        '[permissions] names "single_tunr", which is no tool here. Did you mean "single_turn"?',
        '[plugin.children.agents] names the agent "nobody", which is not defined here. Use one of: intern.',
        '[triggers[0]] names the handler "compcat", which is not defined here. Did you mean "compact"?',
    ]
    assert sorted(quiesce("serve", "--until-idle", "--quiet", cwd=tmp_path).stderr.splitlines()) == warned


def test_a_server_that_does_not_start_is_a_warning(tmp_path):
    (tmp_path / "quiesce.toml").write_text('models.default.backend = "scripted"\nmcp.servers.files.command = "false"')
    assert 'MCP server "files" did not start' in quiesce("doctor", cwd=tmp_path).stdout


def test_the_server_that_it_advises_syncs_each_write(tmp_path):
    (tmp_path / "quiesce.toml").write_text(f'url = "nats://127.0.0.1:{free_port()}"')
    assert "sync_interval: always" in quiesce("doctor", cwd=tmp_path, status=1).stdout


def test_a_turn_whose_handler_is_gone_is_a_problem_unless_its_trigger_leads_to_the_new_name(tmp_path):
    source = 'from quiesce import on\n@on("x", name="{}", session="s")\nasync def {}(turn):\n    await turn.wait("k")'
    config = 'plugins = ["shop.py"]\n[models.default]\nbackend = "scripted"'
    (tmp_path / "quiesce.toml").write_text(config)
    (tmp_path / "shop.py").write_text(source.format("orders", "old"))
    quiesce("emit", "x", cwd=tmp_path)
    quiesce("serve", "--until-idle", cwd=tmp_path)
    (tmp_path / "shop.py").write_text(source.format("orders", "new"))
    assert problems(tmp_path, config, 0) == {}
    (tmp_path / "shop.py").write_text(source.format("other", "new"))
    assert problems(tmp_path, config) == {
        "sessions": 'no worker has the handler "shop.old", which these sessions need: s'
    }
