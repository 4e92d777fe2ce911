"""Pacing Python's garbage collector. At its usual threshold it walks thousands of running turns again and again."""

import gc

_CROWD = 512  # above the default concurrency, so that only a worker which was set up for crowds is paced
_OBJECTS_A_TURN = 250


class _Pace:
    """Entered by whoever runs or follows a turn. While they are a crowd, the threshold follows their number."""

    def __init__(self) -> None:
        self._turns = 0
        self._room = _CROWD
        self._usual: int | None = None

    def __enter__(self) -> None:
        self._turns += 1
        if self._turns > self._room:
            self._room *= 2
            if self._usual is None:
                self._usual = gc.get_threshold()[0]
            if self._usual:  # 0 turns the collector off
                gc.set_threshold(max(self._usual, self._room * _OBJECTS_A_TURN))

    def __exit__(self, *_: object) -> None:
        self._turns -= 1
        if self._usual is not None and self._turns < _CROWD // 2:
            gc.set_threshold(self._usual)
            self._room = _CROWD
            self._usual = None


pace = _Pace()  # one, as the collector is the whole process's
