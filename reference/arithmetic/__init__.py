"""The arithmetics that the layer runs over: exact, rounded as a kernel rounds, and with error bounds."""
