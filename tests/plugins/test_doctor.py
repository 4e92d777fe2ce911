import json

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
