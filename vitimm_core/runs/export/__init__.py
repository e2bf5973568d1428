"""Exporting a run for sharing, and to ONNX. Each estimator supplies its own module and inputs."""

import os

# ONNX Runtime reads this once, when it is imported. Otherwise it stores a device id and uploads usage events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
