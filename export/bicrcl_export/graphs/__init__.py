"""From a run's modules to ONNX graphs."""
