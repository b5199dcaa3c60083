"""`frozen` classes are made and compared as the standard library's frozen dataclasses are."""

import dataclasses
import inspect

import pytest

from samediff.core.frozen import frozen

STANDARD = dataclasses.dataclass(frozen=True)


def defined_by(decorator):
    @decorator
    class Base:
        a: int
        b: list = dataclasses.field(default_factory=list)

    @decorator
    class Derived(Base):
        c: int = dataclasses.field(default=3, kw_only=True)
        d: int = 4

        def __post_init__(self):
            self.b.append(self.a)

    return Derived


@pytest.mark.parametrize(
    ("positional", "named"), [((1,), {}), ((1, (0,), 5), {}), ((), {"a": 2, "c": 7})]
)
def test_arguments_become_fields(positional, named):
    def made(decorator):
        arguments = (list(x) if isinstance(x, tuple) else x for x in positional)
        return dataclasses.asdict(defined_by(decorator)(*arguments, **named))

    assert made(frozen) == made(STANDARD)


def test_it_has_the_usual_parameters_and_refuses_change():
    ours, theirs = defined_by(frozen), defined_by(STANDARD)
    assert [*inspect.signature(ours).parameters] == [*inspect.signature(theirs).parameters]
    assert ours(1) == ours(1) != ours(1, d=5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        ours(1).a = 2
