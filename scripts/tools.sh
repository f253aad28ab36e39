# Setup functions for the scripts in this directory. Source it from the repository root.

tools_directory=$PWD/target/tools

run_as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs the given Debian packages if they are missing, without starting their services.
install_debian_packages() {
  local missing=() package
  if ! command -v apt-get >/dev/null; then
    echo "apt-get was not found; these packages must already be installed: $*" >&2
    return
  fi
  for package; do
    dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  run_as_root apt-get update -qq
  run_as_root bash -c '
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
      trap "rm $policy" EXIT
      printf "#!/bin/sh\nexit 101\n" >$policy && chmod +x $policy
    fi
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -qqy --no-install-recommends "$@"
  ' - "${missing[@]}"
}

# Unpacks the given Debian packages into target/tools/debian, and installs only their libraries.
# Installing Postfix would replace the machine's mail server and configure a service.
unpack_debian_packages() {
  local root=$tools_directory/debian archive
  if ! command -v apt-get >/dev/null; then
    echo "apt-get was not found; the tests that need these packages will fail: $*" >&2
    return
  fi
  if [[ $(cat "$root/packages.stamp" 2>/dev/null) != "$*" ]]; then
    rm -rf "$root"
    mkdir -p "$root"
    (cd "$root" && { apt-get download -qq "$@" || { run_as_root apt-get update -qq && apt-get download -qq "$@"; }; })
    for archive in "$root"/*.deb; do
      dpkg-deb --extract "$archive" "$root"
      dpkg-deb --field "$archive" Depends | tr , '\n' | awk '$1 ~ /^lib/ { print $1 }' >>"$root/libraries.txt"
      rm "$archive"
    done
    echo "$*" >"$root/packages.stamp"
  fi
  install_debian_packages $(<"$root/libraries.txt")
}

install_python_packages() {
  cmp -s scripts/requirements.txt "$tools_directory/requirements.txt" && return
  python3 -c 'import ensurepip' 2>/dev/null || install_debian_packages python3-venv
  python3 -m venv "$tools_directory/venv"
  "$tools_directory/venv/bin/python" -m pip install -q -r scripts/requirements.txt
  cp scripts/requirements.txt "$tools_directory/"
}

install_npm_packages() {
  cmp -s scripts/package.json "$tools_directory/package.installed.json" && return
  mkdir -p "$tools_directory"
  cp scripts/package.json "$tools_directory/"
  npm install --prefix "$tools_directory" --engine-strict --loglevel=error \
    --no-audit --no-fund --no-package-lock --ignore-scripts
  cp scripts/package.json "$tools_directory/package.installed.json"
}

# Debian does not package the ntfy server. If this install fails, the ntfy test is skipped.
install_ntfy() {
  [[ -x $tools_directory/ntfy/bin/ntfy ]] && return
  command -v micromamba >/dev/null &&
    micromamba create -qy -p "$tools_directory/ntfy" -c conda-forge ntfy=2.21.0 >/dev/null ||
    echo "Could not install ntfy from conda-forge; the test against a real ntfy server is skipped." >&2
}

# Debian's psql lacks recent connection parameters. If this install fails, the tests use Debian's.
install_latest_psql() {
  [[ -x $tools_directory/postgresql/bin/psql ]] && return
  command -v micromamba >/dev/null &&
    micromamba create -qy -p "$tools_directory/postgresql" -c conda-forge postgresql=18.6 >/dev/null ||
    echo "Could not install psql from conda-forge; recent URL parameters are not compared with psql." >&2
}

# The package is 400 MB unpacked, so only the operations that the tests need are kept.
install_github_description() {
  local package=@octokit/openapi@24.0.0 file=package/generated/api.github.com.json archive
  local stamp="$package $(cksum <scripts/github-operations.mjs)"
  [[ $(cat "$tools_directory/github-operations.stamp" 2>/dev/null) == "$stamp" ]] && return
  archive=$tools_directory/$(npm pack --silent --pack-destination "$tools_directory" "$package")
  tar -xzOf "$archive" "$file" | node scripts/github-operations.mjs >"$tools_directory/github-operations.json"
  rm "$archive"
  echo "$stamp" >"$tools_directory/github-operations.stamp"
}

install_test_tools() {
  install_debian_packages $(<scripts/debian-packages.txt)
  unpack_debian_packages postfix msmtp
  install_python_packages
  install_npm_packages
  install_github_description
  install_ntfy
  install_latest_psql
}

# Exports HOOKRELAY_TEST_POSTGRES, the URL of a temporary cluster that is deleted on exit.
# Arguments are lines for postgresql.conf.
start_postgres() {
  postgres_directory=$(mktemp -d)
  trap 'scripts/postgres stop "$postgres_directory"; rm -rf "$postgres_directory"' EXIT
  HOOKRELAY_TEST_POSTGRES=$(scripts/postgres create "$postgres_directory" "$@")
  export HOOKRELAY_TEST_POSTGRES
}
