"""The routes that are shaped for the page. They change with it, and are no part of the HTTP API."""

from collections.abc import Callable
from typing import Any

from .._routes import Route, routes
from ..watching import Deployment
from ._attention import Attention
from ._events import Events
from ._forks import Forks
from ._sessions import Sessions
from ._stores import Stores
from ._system import System
from ._turns import Turns


def view_routes(deployment: Deployment, stopping: Callable[[], bool]) -> dict[Route, Any]:
    kernel = deployment.kernel
    views = (
        Attention(deployment),
        Events(deployment),
        Forks(kernel),
        Sessions(deployment, stopping),
        Stores(kernel),
        System(deployment),
        Turns(kernel),
    )
    return {route: answer for view in views for route, answer in routes(view).items()}
