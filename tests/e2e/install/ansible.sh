#!/usr/bin/env bash
# Ansible and its linter. The machine that they manage comes from systemd.sh.
source "$(dirname "$0")/common.bash"
venv=$TOOLS/ansible
[[ -e $venv/done ]] && exit
rm -rf "$venv"
"$PYTHON" -m venv "$venv"
"$venv/bin/pip" install --quiet --no-compile ansible-core ansible-lint
touch "$venv/done"
