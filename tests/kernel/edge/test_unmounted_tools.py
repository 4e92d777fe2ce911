"""A `Tool` that a turn invokes without its being mounted, and marked functions that a factory makes."""

from quiesce import Kernel, Tool, admin, handler, hookimpl, tool
from tests.kernel.rig import new_store
from tests.support import kernel_with, plugin


async def test_it_passes_the_hooks_and_the_journal_and_not_the_mounted_tool_of_its_name():
    ran, attempts = [], []

    @tool(name="pay")
    async def mounted() -> None:
        ran.append("mounted")

    async def pay(turn, args):
        ran.append(args)
        return "paid"

    @hookimpl
    def before_call(call):
        return {**call.args, "seen": True}

    @handler(name="go")
    async def go(turn):
        attempts.append(await turn.invoke(Tool("pay", pay), {"euros": 5}))
        return 1 / (len(attempts) - 1)

    async with kernel_with(mounted, before_call, go) as kernel:
        await kernel.run("go")
    assert (ran, attempts) == ([{"euros": 5, "seen": True}], ["paid", "paid"])


async def test_a_rehearsal_does_not_ask_a_model_that_is_not_mounted():
    asked, store = [], new_store()

    def version(prompt):
        async def note(turn, args):
            asked.append(args)

        @handler(name="go")
        async def go(turn):
            await turn.invoke(
                Tool("model:own", note, effect="none", kind="model", unpredictable=True), {"prompt": prompt}
            )
            await turn.invoke(Tool("pay", note), {})
            await turn.wait("never")

        return plugin(go)

    async with Kernel(plugins=[version("old")], driver=store) as kernel:
        await kernel.run("go")
    async with Kernel(plugins=[version("new")], driver=store, role="inspector") as kernel:
        assert [each.verdict for each in await admin.rehearse(kernel)] == ["unknown"]
    assert asked == [{"prompt": "old"}, {}]


async def test_what_a_factory_makes_with_no_module_belongs_to_the_plugin_that_holds_it(tmp_path):
    (tmp_path / "_factory.py").write_text(
        "from quiesce import handler\n\n\ndef make(name, module):\n"
        "    made = handler(name=name)(lambda: name)\n    made.__module__ = module\n    return made\n"
    )
    (tmp_path / "holder.py").write_text('from _factory import make\n\na, b = make("a", None), make("b", "elsewhere")\n')
    async with Kernel({"url": "memory://"}, plugins=[tmp_path / "holder.py"]) as kernel:
        assert {"a", "b"} & kernel.mounts.handlers.keys() == {"a"}
