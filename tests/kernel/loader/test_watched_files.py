"""The files that `serve --watch` looks at."""

from quiesce import Config, Kernel
from quiesce._kernel import core_of

APP = """
from quiesce import handler

@handler
async def rate():
    import late_rates
    return late_rates.RATE
"""


async def test_a_module_that_a_function_imports_is_watched_all_along(tmp_path):
    """A file that joins or leaves the list counts as changed, and would cause a reload with no edit."""
    rates = tmp_path / "late_rates.py"
    base = tmp_path / "late_base.py"
    (tmp_path / "late_app.py").write_text(APP)
    rates.write_text("from late_base import RATE")
    base.write_text("RATE = 1")
    (tmp_path / "quiesce.toml").write_text('url = "memory://"\nplugins = ["late_app.py"]')
    config = Config.load(tmp_path / "quiesce.toml")
    async with Kernel(config=config) as kernel:
        watched = core_of(kernel).roster.watched_paths
        at_first = {*watched()}
        assert {rates, base} <= at_first
        assert (await kernel.run("late_app.rate")).result == 1
        assert {*watched()} == at_first
        base.write_text("RATE = 22")
        await kernel.refresh({base})
        assert {*watched()} == at_first
        assert (await kernel.run("late_app.rate")).result == 22
