"""A file server that can stop answering, for every process that a lab starts."""

from pathlib import Path

from tests.support.doubles.c_library import compiled


class FileServer:
    """Serves the paths that begin with `prefix`. The test's own process can always reach them."""

    def __init__(self, lab, prefix: Path):
        self._outage = lab.folder / "outage"
        lab.variables |= {
            "LD_PRELOAD": str(compiled("file_server.c", "libfileserver.so")),
            "TEST_SERVED": str(prefix),
            "TEST_OUTAGE": str(self._outage),
        }

    def go_down(self):
        self._outage.touch()

    def come_back(self):
        self._outage.unlink(missing_ok=True)
