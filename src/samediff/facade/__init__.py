"""`SameDiff`, the class that users hold. It delegates, and holds no algorithm."""

from samediff.backends.eager import compiled_call
from samediff.graph.contract.calling import SHORTCUTS
from samediff.transforms.widening import widened_call

SHORTCUTS += compiled_call, widened_call
