"""`SameDiff`, the class that users hold. It delegates, and holds no algorithm."""

from samediff.backends.eager import compiled_call
from samediff.graph.calling import SHORTCUTS

SHORTCUTS.append(compiled_call)
