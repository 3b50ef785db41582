#!/usr/bin/env bash
# For test_containers.py: Compose, Buildah, a root to build on, and the wheels that a build would download.
source "$(dirname "$0")/common.bash"

debian_packages buildah mmdebstrap prometheus prometheus-alertmanager

[[ -d $TOOLS/compose/conda-meta ]] ||
  micromamba create --quiet --yes --prefix "$TOOLS/compose" --channel conda-forge docker-compose

mkdir -p "$TOOLS/image"
cd "$TOOLS/image"
if [[ ! -e root.tar ]]; then
  mmdebstrap --quiet --variant=essential --include=python3,libstdc++6,libgomp1 --format=tar bookworm root.partial
  mv root.partial root.tar
fi
if ! cmp --silent "$REPOSITORY/pyproject.toml" wheels/pyproject.toml; then
  "$PYTHON" -m pip --disable-pip-version-check download --quiet --dest wheels hatchling "${REPOSITORY}[amd]"
  cp "$REPOSITORY/pyproject.toml" wheels/
fi
