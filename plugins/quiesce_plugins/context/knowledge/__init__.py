"""Documents that `quiesce index` has read. The ledger holds their text, so every worker can search them."""

from quiesce import Kernel, Plugin, provide
from quiesce.contracts.search import Source

from ._library import Library


@provide
def documents(kernel: Kernel, plugin: Plugin) -> Source:
    return Library(kernel, plugin)
