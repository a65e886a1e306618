"""A benchmark's worker process. Run as `python -m moehunt.harness.bench.serving FD`."""

import faulthandler
import os
import resource
import sys
import traceback
from multiprocessing.connection import Connection

from moehunt.harness.workers import forkserver as nursery


def main(descriptor: str) -> None:
    nursery.die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    connection = Connection(int(descriptor))
    from moehunt.cases.errors import InvalidInput
    from moehunt.harness.bench.protocol import Answer
    from moehunt.harness.bench.station import Spoilt, Station
    from moehunt.harness.jobs import InternalError

    station = Station(connection.send)
    try:
        while True:
            method, arguments = connection.recv()
            connection.send(Answer(getattr(station, method)(*arguments)))
    except (EOFError, ConnectionError, Spoilt):
        pass
    except InvalidInput as error:
        connection.send(error)
    except Exception as error:  # noqa: BLE001 (reported to the benchmark, which goes on without this layer)
        fault = InternalError(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        fault.add_note(traceback.format_exc())
        connection.send(fault)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
