"""A script that prints each file that it is given as a line of JSON, in whatever order they answer."""

import contextlib
import json
import os
import sys
import threading

# A pipe takes this much in one piece, even after escaping, so the threads' lines do not mix.
_MAX_BYTES = 2048


def _print(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        text = file.read(_MAX_BYTES).decode("ascii", errors="ignore")
        os.write(1, f"{json.dumps([path, text])}\n".encode())


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        threading.Thread(target=_print, args=(argument,)).start()
