"""The instruction sets to test: those of this machine, and the shapes of those that it lacks."""

import dataclasses

from samediff.compiler.cpu import target

# The same IR as for that CPU, which LLVM fits to this one by splitting vectors and spilling.
_SHAPES = {"like-avx512": (64, 32), "like-neon": (16, 32)}
LEVELS = [
    *(target.available_levels() or [""]),
    *(name for name in _SHAPES if name.removeprefix("like-") not in target.available_levels()),
]


def use_level(level, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CPU", "" if level in _SHAPES else level)
    if level in _SHAPES:
        vector_bytes, registers = _SHAPES[level]
        host = target.current_target()
        # These have intrinsics of one width only.
        extensions = tuple(name for name in host.extensions if name not in target.DOT_PRODUCTS)
        shaped = dataclasses.replace(
            host, vector_bytes=vector_bytes, registers=registers, extensions=extensions
        )
        monkeypatch.setattr(target, "_target", lambda *_: shaped)
