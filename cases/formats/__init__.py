"""Quantized weight formats: their tensors, their settings in config.json, and random weights in each."""
