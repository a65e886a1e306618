"""What the interpreter raises."""


class InterpreterUnsound(RuntimeError):
    """The interpreter cannot be made to behave like a GPU, so nothing may be judged on it."""


class OutOfBounds(IndexError):
    """A kernel addressed memory outside the argument that its pointer came from."""
