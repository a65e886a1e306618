"""FlashInfer's fused experts."""
