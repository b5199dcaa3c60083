"""What `==` gives where Python itself may be asking."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from samediff.core.errors import GraphError


class Sameness:
    """Whether a variable is the very object that it was compared with.

    `x in variables` and `x.dim(0) == 1` need that as a truth value. A plain bool would also pass
    for a mask or a condition, with one value throughout, so this is no operand.
    """

    __slots__ = ("_holds", "_method", "_name")

    def __init__(self, holds: bool, name: str, method: str) -> None:
        self._holds, self._name, self._method = holds, name, method

    def __bool__(self) -> bool:
        return self._holds

    def __eq__(self, other: object) -> bool:
        return other == self._holds

    def __hash__(self) -> int:
        return hash(self._holds)

    def __repr__(self) -> str:
        return repr(self._holds)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise GraphError(
            f"here == and != only tell whether {self._name!r} is the same object as the other "
            f"side. To compare their values, write x.{self._method}(y)."
        )


class SamenessOfData(Sameness):
    """Of a number and a single integer that is no size, such as a label or a loop's counter.

    The built-in ops take such an integer for a `Dim`, and branch on it only to skip work. Anywhere
    else, `if i == 0` means its value, and would be false for all of them.
    """

    __slots__ = ()

    def __bool__(self) -> bool:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("samediff."):
            raise GraphError(
                f"{self._name!r} has no value until the graph runs, so Python cannot branch on "
                f"it. Write graph.if_cond(x.{self._method}(y), ...)."
            )
        return self._holds
