"""Sources and sinks, on a broker in memory, so that all of the cost is ours. `make bench-brokers` has real ones."""

from quiesce import Config, Kernel
from quiesce.testing._generated._brokers import MemoryBroker
from tests.support import until

from .case import case

LINK = 'url = "simulated://broker"\ntopic = "orders"\nsubject = "brokered"\n'
TRIGGER = '[[triggers]]\nsubject = "brokered"\nhandler = "echo"\nsession = "s"\n'


def kernel_on(project, broker):
    return Kernel(Config.load(project.folder / "quiesce.toml"), plugins=[broker])


async def handled(project, settings, numbers):
    project.configure(f"{TRIGGER}[[sources]]\n{LINK}{settings}")
    broker = MemoryBroker(is_log=False, most=500)
    async with kernel_on(project, broker) as kernel:
        await until(lambda: kernel.scan("broker-sources"))
        with project.timed():
            for number in numbers:
                broker.add(number)
            await until(lambda: broker.acknowledged == len(numbers), 120)
            await until(lambda: holds_none(kernel), 120)
            await kernel.idle()
        return [turn.result for turn in await kernel.history("s")]


async def holds_none(kernel):
    return not (await kernel.get("broker-sources/orders"))["held"]


@case("sources", "config", usual=100, each={"commit": 2})
async def in_order(project, size):
    """{} messages from a broker to one session, until all are handled"""
    assert await handled(project, "", range(size)) == list(range(size))


@case("sources", "config", usual=100, each={"commit": 2})
async def by_a_field(project, size):
    """{} messages from a broker in reverse, put in order and handled"""
    settings = 'order = "{data}"\norder_wait = 0.2\n'
    assert await handled(project, settings, range(size)[::-1]) == list(range(size))


@case("sinks", "config", usual=50, each={"commit": 2})
async def publish(project, size):
    """{} events, until a broker has them all"""
    project.configure(f"[[sinks]]\n{LINK}")
    broker = MemoryBroker(is_log=False, most=500)
    async with kernel_on(project, broker) as kernel:
        with project.timed():
            for number in range(size):
                await kernel.emit("brokered", number)
            await kernel.idle()
    assert [int(each.payload) for each in broker.published] == list(range(size))
