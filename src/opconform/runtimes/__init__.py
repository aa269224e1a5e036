"""Backends for ONNX Runtime, OpenVINO and Inductor. A runtime is imported only when its backend is opened."""
