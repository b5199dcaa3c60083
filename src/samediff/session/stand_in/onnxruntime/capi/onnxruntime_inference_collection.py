from samediff.session import InferenceSession

from .onnxruntime_pybind11_state import *  # noqa: F403

Session = InferenceSession
