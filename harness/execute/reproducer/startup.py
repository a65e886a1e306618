"""What a script does before it imports torch. Like `runtime`, it is copied into the script."""

import faulthandler
import os
import re
import signal
import subprocess
import sys
import traceback
from types import TracebackType


def unable(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
    """Python's own exit code for an exception is 1, which here means the defect."""
    traceback.print_exception(error)
    print("UNABLE: the call was refused, or this script failed outside it", flush=True)
    os._exit(2)


def go_on_in_child() -> None:
    """Only the child returns. The parent waits, so that it can report a crash."""
    if sys.argv[1:] == ["--child"]:
        faulthandler.enable()
        return
    child = subprocess.run([sys.executable, "-u", sys.argv[0], "--child"], stdout=subprocess.PIPE, text=True)
    print(child.stdout, end="")
    code = child.returncode
    if code in (0, 1, 2) and re.search("^(OK|DEFECT|UNABLE): ", child.stdout, re.MULTILINE):
        sys.exit(code)
    print(f"DEFECT: the process ended with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}")
    sys.exit(1)
