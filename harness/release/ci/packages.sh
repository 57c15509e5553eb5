# Install the system packages that are missing. This runs only in a container or on a hosted Linux runner.
if command -v apt-get >/dev/null; then
    missing=$(for name in $packages; do dpkg -s "$name" >/dev/null 2>&1 || echo "$name"; done)
    if [ -n "$missing" ]; then
        root=$([ "$(id -u)" = 0 ] || echo sudo)
        $root apt-get update -qq
        # Ubuntu 22.04, which many toolkits' images have, comes with Python 3.10. Only AMD's images know ROCm's packages.
        missing=$(for name in $missing python3.11-venv; do if apt-cache show "$name" >/dev/null 2>&1; then echo "$name"; fi; done)
        # shellcheck disable=SC2086
        $root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
    fi
fi
