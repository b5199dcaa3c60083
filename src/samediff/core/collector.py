"""Keeps Python's cycle collector from going over the same objects again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_PER_COLLECTION = 2**18


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For work that makes many objects which last. Collecting would take a fifth of its time."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _OBJECTS_PER_COLLECTION:  # the user's choice, or an outer block's
        yield
        return
    try:
        gc.set_threshold(_OBJECTS_PER_COLLECTION, *usual[1:])
        yield
    finally:
        gc.set_threshold(*usual)
