#!/usr/bin/env bash
# A Debian root that boots with systemd-nspawn, and the wheels that an install without a network needs.
source "$(dirname "$0")/common.bash"
folder=$TOOLS/systemd
mkdir -p "$folder"
cd "$folder"

debian_packages git procps
packages=systemd,acl,dbus,make,procps,python3,python3-venv,sudo
if [[ $(cat root.done 2>/dev/null) != "$packages" ]]; then
  debian_packages mmdebstrap debian-archive-keyring
  rm -rf root root.done nspawn
  mmdebstrap --quiet --variant=apt --include="$packages" \
    --customize-hook='chroot "$1" sh -c "cd /tmp && apt-get -qq download systemd-container"' \
    --customize-hook='dpkg -x "$1"/tmp/systemd-container_*.deb nspawn && rm "$1"/tmp/*.deb' \
    bookworm root
  echo "$packages" >root.done
fi

wanted=$("$PYTHON" - "$REPOSITORY/pyproject.toml" <<'PYTHON'
import sys

import tomli

with open(sys.argv[1], "rb") as file:
    project = tomli.load(file)
print(*project["build-system"]["requires"], *project["project"]["dependencies"], sep="\n")
print(*project["project"]["optional-dependencies"]["amd"], sep="\n")
PYTHON
)
if [[ $(cat wheels.done 2>/dev/null) != "$wanted" ]]; then
  rm -rf wheels wheels.done
  # For the container's Python, whichever this machine has.
  "$PYTHON" -m pip download --quiet --dest wheels --python-version 3.11 --only-binary :all: \
    --requirement <(echo "$wanted")
  echo "$wanted" >wheels.done
fi
