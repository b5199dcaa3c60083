"""The first files that `fuzz.py` makes for each reader."""

from collections import Counter

import pytest
from fuzzing.fuzz import outcome, target_for
from fuzzing.seeds import write_seeds
from fuzzing.targets import TARGETS


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    return write_seeds(tmp_path_factory.mktemp("seeds"))


@pytest.mark.parametrize("reader", TARGETS)
def test_a_changed_file_loads_or_is_refused(seeds, tmp_path, reader):
    target = target_for(reader, seeds)
    outcomes = [outcome(target, tmp_path / "changed", number) for number in range(200)]
    assert [details for _, details in outcomes if details] == []
    counts = Counter(found for found, _ in outcomes)
    assert min(counts["loaded"], counts["refused"]) >= 10  # so the changes get past the checksums
