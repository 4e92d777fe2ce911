"""For a tool that acts over a network: whether a failure means that nothing happened, or that nobody knows."""

from quiesce.shared.effects import failure, leaves_doubt, was_sent

__all__ = ["failure", "leaves_doubt", "was_sent"]
