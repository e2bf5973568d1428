"""The estimators. Each subpackage holds one model: its definition, presets, network, training and ONNX export."""
