"""Models: `models` mounts each `[models.NAME]` with its failover and limits, and the others are its backends."""
