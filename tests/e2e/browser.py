"""A page as headless Chromium renders it. install/browser.sh installs the browser."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_TIMEOUT_SECONDS = 180


class Rendering(NamedTuple):
    dom: str
    png: bytes
    # Script errors and whatever the page's security policy blocked.
    console: list[str]


def render(page: str | Path, *, width=1200, height=1400, dark=False) -> Rendering:
    """Open a URL, or a file given as a Path."""
    url = page.resolve().as_uri() if isinstance(page, Path) else page
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        screenshot = Path(folder, "page.png")
        argv = [
            "chromium",
            "--headless",
            # The sandbox refuses to run as root.
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-first-run",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
            "--hide-scrollbars",
            "--enable-logging=stderr",
            f"--user-data-dir={folder}/profile",
            f"--window-size={width},{height}",
            f"--blink-settings=preferredColorScheme={0 if dark else 1}",
            f"--screenshot={screenshot}",
            "--dump-dom",
            url,
        ]
        variables = {"PATH": "/usr/bin:/bin", "HOME": folder}
        done = subprocess.run(argv, env=variables, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        assert done.returncode == 0, done.stderr
        assert done.stdout, done.stderr
        return Rendering(done.stdout, screenshot.read_bytes(), re.findall(r":CONSOLE\S* (.*)", done.stderr))
