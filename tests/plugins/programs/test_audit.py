import json

from tests.plugins.command import command as command

TOOLS = """
from quiesce import tool

@tool(effect="none", meta={"external": True, "price": 0.01})
async def fetch(n: int) -> str:
    return "x" * 3998
"""
CONFIG = """
plugins = ["web.py"]
[models.default]
backend = "scripted"
steps = [
  { calls = [{ name = "compose", arguments = { code = "len([await fetch(n=n) for n in range(9)])" } }] },
  { text = "nine" },
]
price = { input = 2.0, output = 10.0 }
"""


def test_audit_tags_each_step_and_works_out_its_figures(tmp_path, command):
    (tmp_path / "web.py").write_text(TOOLS)
    (tmp_path / "quiesce.toml").write_text(CONFIG)
    usage = json.loads(command("run", "go", "--session", "s", "--json").stdout)["usage"]
    usage.pop("cost")
    command("call", "fetch", '{"n": 1}')
    audit = json.loads(command("audit", "s", "--json").stdout)
    assert [tuple(step.values()) for step in audit["steps"]] == [
        ("compose", "local", 1),
        ("fetch", "external", 9),
        ("model:default", "model", 2),
    ]
    assert audit["determinism"] == round(10 / 12, 4)
    assert audit["kept_out_tokens"] == (9 * 4000 - 1) // 4
    written = len("go" + "compose" + '{"code":"len([await fetch(n=n) for n in range(9)])"}' + "nine")
    assert audit["context_efficiency"] == round(written / (written + len("9")), 4)
    assert audit["tokens_per_decision"] == sum(usage.values()) / 2 and audit["cache_hit_rate"] == 0
    assert audit["cost"] == round(0.09 + (2 * usage["input_tokens"] + 10 * usage["output_tokens"]) / 1e6, 6)
    assert "tokens" in audit["estimated"]
    everything = command("audit").stdout
    assert "external  10" in everything and "estimate" in everything


def test_a_scripted_models_tokens_are_estimates_under_any_of_its_names(tmp_path, command):
    (tmp_path / "quiesce.toml").write_text('[models]\nmain = "local"\nlocal = { backend = "scripted" }')
    command("run", "go")
    assert "tokens" in json.loads(command("audit", "--json").stdout)["estimated"]


def test_a_saving_counts_the_instructions_that_each_request_was_billed_for(tmp_path, command):
    (tmp_path / "web.py").write_text(TOOLS.replace("3998", "1"))
    steps = ", ".join(f'{{ calls = [{{ name = "fetch", arguments = {{ n = {n} }} }}] }}' for n in (11, 22, 33))
    config = f'plugins = ["web.py"]\nmodels.default = {{ backend = "scripted", steps = [{steps}, {{ text = "ok" }}] }}'
    (tmp_path / "quiesce.toml").write_text(f'{config}\nagents.default.instructions = "{"Be brief. " * 4000}"')
    for _ in range(3):
        command("run", "Fetch 11, 22 and 33")
    audit = json.loads(command("audit", "--json").stdout)
    assert audit["replayed"]["tokens"] == sum(audit["tokens"].values())
    assert audit["saving"]["model_calls"] == 6 and 0.45 < audit["saving"]["tokens"] / audit["replayed"]["tokens"] < 0.5
