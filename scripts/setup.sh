# What the other scripts share. Sourcing it moves to the project's root.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export PATH="$PWD/.venv/bin:$PATH:/usr/local/cuda/bin"
# The Python package compiles the library again in its own folder, which ccache makes free, provided
# that both builds call the compiler by the same name.
export CXX="${CXX:-c++}"
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
export CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

say() { printf '\n== %s\n' "$*"; }
have() { command -v "$1" >/dev/null; }
at_least() { printf '%s\n' "$1" "$2" | sort --check=quiet --version-sort; } # least, actual

if [[ -z ${ATTNKIT_CUDA:-} ]]; then
  ATTNKIT_CUDA=OFF
  if have nvcc && at_least 12.5 "$(nvcc --version | grep -oP 'release \K[0-9.]+')"; then
    ATTNKIT_CUDA=ON
  else
    echo "There is no nvcc 12.5 or later, so the CUDA back end is left out."
  fi
fi

# Installs those of the Debian or Ubuntu packages that are missing.
need_packages() {
  if ! have apt-get; then
    echo "There is no apt-get here, so these or their equals must be installed already: $*"
    return
  fi
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing with apt-get: ${missing[*]}"
  if ((EUID != 0)); then
    have sudo || { echo "That needs root, and sudo is missing." >&2 && exit 1; }
    apt=(sudo "${apt[@]}")
  fi
  "${apt[@]}" update || echo "Some package lists could not be updated; trying with the rest."
  local offered=()
  for package in "${missing[@]}"; do
    if apt-cache show "$package" >/dev/null 2>&1; then
      offered+=("$package")
    else
      echo "This system does not offer $package; going on without it."
    fi
  done
  "${apt[@]}" install -y --no-install-recommends "${offered[@]}"
}

need_venv() {
  local has_headers_and_pip='
import ensurepip, os, sys, sysconfig
sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))'
  python3 -c "$has_headers_and_pip" 2>/dev/null || need_packages python3-dev python3-venv
  if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    say "Creating .venv"
    hash -r
    PATH="${PATH#*:}" python3 -m venv --clear .venv
    hash -r
  fi
}

# Installs dependency groups of pyproject.toml in .venv.
need_python_groups() {
  need_venv
  say "Installing in .venv what is missing of these groups in pyproject.toml: $*"
  local groups=("${@/#/--group=}")
  if have uv || .venv/bin/python -m pip install --quiet uv; then
    UV_SYSTEM_CERTS=1 uv pip install --python .venv/bin/python "${groups[@]}" && return
  fi
  echo "uv failed; using pip, which is slower."
  .venv/bin/python -m pip install --quiet 'pip>=25.1'
  .venv/bin/python -m pip install "${groups[@]}"
}

need_build_tools() {
  need_packages g++ cmake ninja-build ccache libhwy-dev nlohmann-json3-dev libcli11-dev "$@"
  local version
  version=$(cmake --version | awk 'NR == 1 { print $3 }')
  if ! at_least 3.25 "$version"; then
    need_venv
    say "Installing a newer CMake than $version in .venv"
    .venv/bin/python -m pip install --quiet 'cmake>=3.25'
    hash -r
  fi
}

# Builds in build/, with these CMake options.
build() {
  say "Building in build/ (CUDA back end: $ATTNKIT_CUDA)"
  local generator=(-G Ninja)
  [[ ! -f build/CMakeCache.txt ]] || generator=()  # a folder made by hand keeps its own
  cmake -S . -B build "${generator[@]}" -DATTNKIT_CUDA="$ATTNKIT_CUDA" "$@"
  cmake --build build
}

# Takes further options of pip, such as another target than .venv.
install_package() {
  say "Installing the Python package"
  .venv/bin/python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
    --config-settings=build-dir=build/wheel \
    --config-settings=cmake.define.ATTNKIT_CUDA="$ATTNKIT_CUDA" "$@" .
}

# Builds the library with its tests, and installs the Python package in .venv.
build_everything() {
  need_build_tools libgtest-dev libgmock-dev libopenmpi-dev openmpi-bin
  need_python_groups build test "$@"
  build -DATTNKIT_TESTS=ON
  install_package
}
