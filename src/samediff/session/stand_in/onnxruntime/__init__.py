"""What `import onnxruntime` gives after `samediff.replace_onnxruntime()`."""

import pkgutil

import samediff

from . import capi as capi
from .capi.onnxruntime_pybind11_state import *  # noqa: F403
from .capi.onnxruntime_pybind11_state import get_version_string

__version__ = get_version_string()
__samediff_version__ = samediff.__version__

# The tools that the real package has in plain Python, such as `quantization`, are found there if
# it is installed. Its native library lies in `capi`, which ours hides.
__path__ = pkgutil.extend_path(__path__, __name__)  # noqa: F405
