"""The model that a command reads."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from samediff.cli.arguments import Backend, parsed_shapes
from samediff.cli.terminal import working
from samediff.facade.samediff import SameDiff
from samediff.loading import load


def load_model(
    path: Path,
    outputs: Sequence[str] | None,
    shapes: Sequence[str] | None,
    trust_shapes: bool,
    backend: Backend = Backend.compiled,
    threads: int | None = None,
) -> SameDiff:
    """The options are as the command line gives them."""
    with working(f"Loading {path}"):
        return load(
            path,
            outputs=outputs,
            shapes=parsed_shapes(shapes),
            trust_shapes=trust_shapes,
            backend=backend.value,
            threads=threads,
        )
