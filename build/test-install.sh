#!/usr/bin/env bash
# Usage: test-install.sh PYTHON PACKAGE
# Installs a wheel, sdist or URL in a new environment outside the checkout, and runs the demo there.
# torch, a download of gigabytes, is borrowed from PYTHON.
set -euo pipefail
python=$1 package=$2
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
# Cargo goes by modification times, and could take another copy's build for this one's.
unset CARGO_TARGET_DIR
unset PYTHONPATH PYO3_PYTHON

"$python" -m venv env
env/bin/pip install --no-deps --no-cache-dir "$package"
# torch is added only now, so that the build had none. Our own packages come first on the path.
site='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$site" > "$(env/bin/python -c "$site")/torch.pth"
env/bin/python -m serrate
