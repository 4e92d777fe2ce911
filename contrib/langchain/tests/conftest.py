import gc

import pytest

from tests.conftest import _no_outside_settings as _no_outside_settings
from tests.conftest import anyio_backend as anyio_backend

pytest.register_assert_rewrite("tests.plugins.adapters")
gc.set_threshold(100_000)  # by default, walking the framework's objects takes a sixth of the time
