#!/usr/bin/env bash
# Build the given targets of deploy/Dockerfile, and a pause image, as archives in FOLDER/images.
# It pulls nothing: mmdebstrap makes a base with Python from Debian's packages.
# Run it in a mount namespace of its own: unshare --mount build_images.sh FOLDER TARGET...
set -euo pipefail
tools=$(realpath "$1")
mount -t overlay overlay -o "lowerdir=$tools/root/usr:/usr" /usr
export BUILDAH_ISOLATION=chroot
buildah() {
    command buildah --storage-driver overlay --root "$tools/layers" --runroot "$tools/run" \
        "$1" --signature-policy "$tools/root/etc/containers/policy.json" "${@:2}"
}
save() {
    rm -f "$tools/images/$1.tar"
    buildah push --quiet "localhost/$1" "docker-archive:$tools/images/$1.tar:$2"
}
mkdir -p "$tools"/{images,base,pause}

if [ ! -e "$tools/images/pause.tar" ]; then
    mmdebstrap --quiet --variant=apt --include=python3-venv,ca-certificates bookworm \
        "$tools/base/root.tar"
    # So that pip trusts what this machine trusts.
    cp /etc/ssl/certs/ca-certificates.crt "$tools/base"
    printf '%s\n' 'FROM scratch' 'ADD root.tar /' 'COPY ca-certificates.crt /etc/ssl/certs/' \
        'ENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt PATH=/usr/bin:/bin' > "$tools/base/Dockerfile"
    cp /usr/bin/busybox "$tools/pause"
    printf '%s\n' 'FROM scratch' 'COPY busybox /' 'ENTRYPOINT ["/busybox", "sleep", "inf"]' \
        > "$tools/pause/Dockerfile"
    for image in base pause; do buildah build --quiet -t "localhost/$image" "$tools/$image"; done
    save pause pause:1
fi

version=$(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
# The node has no use for PyTorch, whose CUDA libraries would fill its disk.
for image in "${@:2}"; do
    buildah build --quiet --layers --pull-never --build-arg BASE=localhost/base \
        --build-arg EXTRAS=http,images,privacy \
        -f deploy/Dockerfile --target "$image" -t "localhost/$image" .
    save "$image" "sedna-like-$image:$version"
done
