"""Lightning, Hugging Face's Trainer and ONNX."""
