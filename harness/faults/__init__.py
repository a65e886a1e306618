"""Known bugs, planted in a copy of the kernels to prove that the hunt catches them."""
