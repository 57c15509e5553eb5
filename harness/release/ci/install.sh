# Install llama-harness, unless the runner has it and no package is named.
if [ -n "${LLAMA_HARNESS_PACKAGE:-}" ] || ! command -v llama-harness >/dev/null; then
    package=${LLAMA_HARNESS_PACKAGE:-$package}
    : "${package:?set LLAMA_HARNESS_PACKAGE to a wheel or a git URL of llama-harness}"
    python=$(for name in python3 python3.15 python3.14 python3.13 python3.12 python3.11; do
        "$name" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$name" && break
    done; true)
    : "${python:?this runner needs Python 3.11 or later, with its venv module}"
    venv=${RUNNER_TEMP:-$PWD/.cache}/llama-harness-venv
    "$python" -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --prefer-binary "$package"
    export PATH="$venv/bin:$PATH"
    if [ -n "${GITHUB_PATH:-}" ]; then echo "$venv/bin" >>"$GITHUB_PATH"; fi
fi
