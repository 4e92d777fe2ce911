"""The results that a simulation makes up fit the tool's schema."""

from random import Random

import pytest

from quiesce.testing._samples import Samples


@pytest.mark.parametrize("reference", ["#/$defs/either/anyOf/0", "#/$defs/a~1b", "#/$defs/a%20b"])
def test_a_sample_follows_a_pointer_through_lists_and_escapes(reference):
    seven = {"const": 7}
    definitions = {"either": {"anyOf": [seven]}, "a/b": seven, "a b": seven}
    assert Samples().of({"$ref": reference, "$defs": definitions}, Random(0)) == 7
