"""Standalone scripts that show a finding with only torch and the library at fault.

A script is the call, its tensors and a fixed runtime. Nothing here knows which op it is for.
"""
