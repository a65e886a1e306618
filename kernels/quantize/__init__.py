"""Quantization of the GEMMs' inputs."""
