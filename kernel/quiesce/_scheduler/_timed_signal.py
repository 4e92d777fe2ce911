"""Waiting for the next of many signals, with a time-out that is seldom reached."""

import asyncio


class TimedSignal:
    """For one waiting task. A timer for each token would cost more than the token, so one serves many waits."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[bool] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0

    def fire(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(True)

    def wait(self, seconds: float) -> "asyncio.Future[bool]":
        """Whether a signal came in time. One from before the wait does not count."""
        self._waiter = self._loop.create_future()
        self._deadline = self._loop.time() + seconds
        if self._timer is None or self._timer.when() > self._deadline:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(self._deadline, self._expire, self._deadline)
        return self._waiter

    def _expire(self, deadline: float) -> None:
        self._timer = None
        if self._waiter is None or self._waiter.done():
            return
        if deadline < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._expire, self._deadline)
        else:
            self._waiter.set_result(False)
