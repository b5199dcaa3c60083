"""The `source` of a graph whose file says itself what is to be trained."""

from dataclasses import dataclass

from samediff.graph.variable import Weight


@dataclass(frozen=True)
class Declared:
    """`make_trainable` takes these, and those that are variables already, instead of guessing."""

    trainable: frozenset[Weight] = frozenset()
