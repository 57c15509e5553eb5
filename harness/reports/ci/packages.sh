# Install the system packages that are missing. This runs only in a container or on a hosted Linux runner.
if command -v apt-get >/dev/null; then
    missing=$(for name in $packages; do dpkg -s "$name" >/dev/null 2>&1 || echo "$name"; done)
    if [ -n "$missing" ]; then
        root=$([ "$(id -u)" = 0 ] || echo sudo)
        $root apt-get update -qq
        # Ubuntu 22.04, which many toolkits' images have, comes with Python 3.10.
        if apt-cache show python3.11-venv >/dev/null 2>&1; then missing="$missing python3.11-venv"; fi
        # shellcheck disable=SC2086
        $root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
    fi
fi
