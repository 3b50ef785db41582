# Sourced by each installer. An installer does nothing when what it installs is already there.
set -euo pipefail
REPOSITORY=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
TOOLS=$REPOSITORY/.e2e
mkdir -p "$TOOLS"

# Installs Debian packages without starting their services.
debian_packages() {
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  (
    flock 9
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then
      trap 'rm /usr/sbin/policy-rc.d' EXIT
      printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
      chmod +x /usr/sbin/policy-rc.d
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
  ) 9>"$TOOLS/apt.lock"
}
