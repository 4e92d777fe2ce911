from quiesce_django import transactional
from shop.models import Order, Refund

from quiesce import tool


@tool(effect="none")
def is_in_stock(order: int) -> bool:
    """Whether an order's item can be sent."""
    return Order.objects.get(id=order).item.lower() == "lamp"


@transactional
def refund(order: int, reason: str) -> str:
    """Give a customer the money for an order back."""
    refund = Refund.objects.create(order=Order.objects.get(id=order), reason=reason)
    return f"Refunded {refund.order.cents} cents."
