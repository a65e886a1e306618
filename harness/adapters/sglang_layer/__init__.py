"""The MoE layer of SGLang's own model classes."""
