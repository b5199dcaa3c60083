"""Tells the members that users may rely on from those that only passes and importers use."""

from typing import ClassVar


class HidesPlumbing:
    """Leaves the names in `_plumbing` out of `dir()`, and so of completion and the pinned surface.

    They have no underscore because other layers call them, but they may change in any release.
    """

    _plumbing: ClassVar[tuple[str, ...]] = ()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in self._plumbing]
