"""The damage of tests/formats/test_fuzz.py, done to the samples that take longest to read."""

import pytest

from tests.formats.test_fuzz import SLOW, prepare, samples
from tests.fuzzing import SECONDS, assert_no_faults


@pytest.mark.timeout(300 + SECONDS)
@pytest.mark.parametrize("format", SLOW)
def test_damage_gives_the_right_tree_or_an_error(tmp_path, format):
    assert_no_faults(format, prepare, samples(format, tmp_path))
