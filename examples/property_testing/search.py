"""Finds the double charge in billing.py, prints the shortest story of it, and finds none in the fix."""

import billing
import billing_fixed
from payments import FakePayments, Payments

from quiesce import Event
from quiesce.testing import Violation, World, check_plugin

ORDERS = [Event("orders.placed", {"order": order}) for order in ("a", "b")]


def nobody_pays_twice(world: World) -> None:
    charged = list(world[Payments].orders.values())
    assert len(charged) == len(set(charged)), f"charged for {charged}"


for plugin in (billing, billing_fixed):
    try:
        check_plugin(plugin, ORDERS, nobody_pays_twice, fakes={Payments: FakePayments}, examples=50)
        print(f"{plugin.__name__}: no story breaks the invariant")
    except Violation as violation:
        print(f"{plugin.__name__}: {violation}")
