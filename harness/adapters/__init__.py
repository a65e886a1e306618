"""The built-in targets. Each calls its real package, and is a target like any user's."""
