import cProfile
import pstats

import pytest


@pytest.fixture
def count_calls():
    """How many functions `function(*arguments)` calls: a measure of time that never varies."""

    def count(function, *arguments):
        profile = cProfile.Profile()
        profile.runcall(function, *arguments)
        return pstats.Stats(profile).total_calls

    return count
