import pytest

from tests.conftest import _no_outside_settings as _no_outside_settings
from tests.conftest import anyio_backend as anyio_backend

pytest.register_assert_rewrite("tests.plugins.adapters")
