import json

from tests.support import quiesce

PLUGIN = """
import logging
import os
import warnings

from quiesce import Turn, on, tool

log = logging.getLogger(__name__)


@tool(effect="none")
def in_thread() -> None:
    '''Log.'''
    try:
        raise ValueError(os.environ["SHOP_KEY"])
    except ValueError:
        log.exception("in a thread")


@on("orders", session="shop")
async def order(turn: Turn) -> None:
    own = logging.FileHandler("own.log")
    own.setFormatter(logging.Formatter("%(message)s %(args)s"))
    log.addHandler(own)
    log.info("key %s", os.environ["SHOP_KEY"])
    log.info("%d does not fit", os.environ["SHOP_KEY"])
    warnings.warn("old")
    await turn.call("in_thread", {})
"""


def test_a_plugins_records_are_json_with_their_turn_and_no_secret(tmp_path):
    (tmp_path / "shop.py").write_text(PLUGIN)
    (tmp_path / "quiesce.toml").write_text('plugins = ["./shop.py"]\nsecrets.shop = { env = "SHOP_KEY" }')
    env = {"SHOP_KEY": "open-sesame-1234"}
    quiesce("emit", "orders", cwd=tmp_path, env=env)
    log = quiesce("serve", "--json", "--until-idle", cwd=tmp_path, env=env).stderr
    lines = [json.loads(line) for line in log.splitlines()]
    [ending] = [line for line in lines if "status" in line]
    own = [line for line in lines if line["logger"] != "quiesce"]
    assert [(line["session"], line["turn"]) for line in own] == [("shop", ending["turn"])] * 4
    assert own[0]["message"] == "key [secret shop]"
    assert own[3]["message"].endswith("ValueError: [secret shop]")
    own_log = (tmp_path / "own.log").read_text()
    assert "sesame" not in log + own_log and "key [secret shop] ('[secret shop]',)" in own_log
    assert "session" not in next(line for line in lines if line["message"] == "serving")
