from .onnxruntime_pybind11_state import *  # noqa: F403
from .onnxruntime_pybind11_state import InferenceSession

Session = InferenceSession
