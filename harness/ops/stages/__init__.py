"""The stages after the router, each as an op of its own."""
