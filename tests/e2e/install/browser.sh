#!/usr/bin/env bash
# Chromium, to render the pages that gpuwatchd serves and writes.
source "$(dirname "$0")/common.bash"

debian_packages chromium fonts-dejavu-core
