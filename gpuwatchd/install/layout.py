"""Where an installed service's files are."""

from pathlib import Path

from gpuwatchd.config.locations import SYSTEM_UNIT

USER = "gpuwatchd"
SERVICE = SYSTEM_UNIT.name
COMMAND = Path("/usr/local/bin/gpuwatchd")
DROP_INS = SYSTEM_UNIT.with_name(f"{SERVICE}.d")
ACCOUNT_FILE = Path("/etc/sysusers.d/gpuwatchd.conf")
# scripts/install-service builds a virtual environment here for each version.
RELEASES = Path("/opt/gpuwatchd/releases")
OPT_INS = ("docker", "apptainer")


def drop_in(opt_in: str) -> Path:
    # Early in the order, so that a site's own drop-ins outrank it.
    return DROP_INS / f"10-{opt_in}.conf"


def shipped(name: str) -> bytes:
    return (Path(__file__).with_name("units") / name).read_bytes()
