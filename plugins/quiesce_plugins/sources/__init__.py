"""Where events come from, and which of them wake an agent: webhooks, schedules, timers, files and triggers."""
