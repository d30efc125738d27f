#!/usr/bin/env bash
# Build both images with buildah, and train one round between them. Run it as root.
# It pulls nothing: mmdebstrap makes a base with Python from Debian's packages.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod a+rx "$work"
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --storage-driver vfs --root "$work/images" --runroot "$work/run" "$@"; }

mmdebstrap --quiet --variant=apt --include=python3-venv,ca-certificates bookworm "$work/base.tar"
base=$(buildah from scratch)
buildah add --quiet "$base" "$work/base.tar" /
# So that pip trusts what this machine trusts.
buildah copy --quiet "$base" /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
buildah config --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt --env PATH=/usr/bin:/bin "$base"
buildah commit --quiet "$base" localhost/base

declare -A containers
for image in aggregator worker; do
    buildah build --quiet --pull-never --build-arg BASE=localhost/base -f deploy/Dockerfile \
        --target "$image" -t "localhost/$image" .
    containers[$image]=$(buildah from --pull-never "localhost/$image")
done
inside() { buildah run "${containers[$1]}" -- "${@:2}"; }

for image in aggregator worker; do
    [ "$(inside "$image" id -u)" = 65532 ]
    buildah inspect --format '{{.OCIv1.Config.Entrypoint}}' "localhost/$image" | grep -Fx '[sedna-like]'
done
inside aggregator python -c 'import importlib.util, sedna_like.k8s.operator
assert importlib.util.find_spec("tensorflow") is None'
inside worker python -c 'import numpy, sedna_like.demo.smartwatch as demo
x, y = demo.windows([1]); numpy.savez("data", x=x, y=y)'

port=$(inside aggregator python -c 'import socket
print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
inside aggregator sedna-like aggregator --job check --listen "127.0.0.1:$port" --rounds 1 \
    --workers 1 --give-up-after 120 &
inside worker sedna-like worker --job check --aggregator "127.0.0.1:$port" --name site \
    --estimator sedna_like.demo.model:Exercise --train-data data.npz --give-up-after 120
wait $!
buildah images
