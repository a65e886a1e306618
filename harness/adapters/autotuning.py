"""Whether training libraries run their autotuners, which take minutes for each new shape."""

import os

# A hunt meets a new shape in nearly every case, so it is off unless a benchmark asks for it.
AUTOTUNE = os.environ.get("MOEHUNT_AUTOTUNE", "0") == "1"
