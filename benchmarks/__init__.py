"""Times samediff beside ONNX Runtime, OpenVINO and PyTorch, and checks every answer."""

import os
import sys

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None  # OpenVINO does without it if it cannot be imported

THREADS = 2
