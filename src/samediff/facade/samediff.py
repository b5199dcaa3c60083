"""`SameDiff`, put together from its parts."""

from samediff.facade.explaining import Explaining
from samediff.facade.inspecting import Inspecting
from samediff.facade.nd4j_names import Nd4jNames
from samediff.facade.saving import Saving
from samediff.ops.builder import Builder


class SameDiff(Saving, Inspecting, Explaining, Nd4jNames, Builder):
    """A graph that can be built, run, differentiated, edited, trained and saved.

    `backend` is "compiled" (machine code) or "reference" (NumPy). `threads` defaults to the cores
    that the process may use. `precision` permits faster, coarser products where the CPU has them.
    """
