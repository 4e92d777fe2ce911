"""What stands in for an effect's result can be read as the tool's result type."""

from datetime import date, datetime, time, timedelta
from typing import Literal
from uuid import UUID

import pytest
from pydantic import TypeAdapter

from quiesce.shared.placeholders import placeholder


@pytest.mark.parametrize("kind", [Literal["ok"], tuple[int, str], date, datetime, time, timedelta, UUID, int | None])
def test_a_placeholder_fits_its_type(kind):
    adapter = TypeAdapter(kind)
    adapter.validate_python(placeholder(adapter.json_schema()))
