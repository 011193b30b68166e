# Adds the bundle to an image. Give your job's image as BASE, so that hva checks its NCCL or ROCm and its libibverbs:
#
#   make bundle
#   podman build --file Containerfile --build-arg BASE=your-job-image --tag your-image-with-hva .
#
# The default base has no NCCL and no ROCm. It serves for NICs, and for NVIDIA GPUs, whose driver the runtime mounts.
ARG BASE=debian:12

FROM ${BASE} AS unpacked
USER root
COPY dist/hva-bundle-*.tar.gz /tmp/dist/
RUN set -- /tmp/dist/hva-bundle-*-"$(uname -m)".tar.gz \
    && if [ $# != 1 ] || [ ! -f "$1" ]; then echo "dist/ must hold one bundle for $(uname -m)" >&2; exit 1; fi \
    && mkdir -p /opt/hva && tar -xzf "$1" -C /opt/hva

FROM ${BASE}
USER root
# A base that has libibverbs keeps its own, with its providers: they may be a vendor's, and they are what the job uses.
RUN if PATH="$PATH:/sbin" ldconfig -p | grep -q 'libibverbs\.so\.1'; then :; \
    elif command -v apt-get >/dev/null; then \
        apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 \
        && rm -rf /var/lib/apt/lists/*; \
    elif command -v dnf >/dev/null; then dnf install -y libibverbs librdmacm && dnf clean all; \
    else echo "add libibverbs, its providers and librdmacm to the base image" >&2; exit 1; fi
COPY --from=unpacked /opt/hva /opt/hva
RUN mkdir -p /usr/local/bin && ln -s /opt/hva/bin/hva /usr/local/bin/hva && hva --version
CMD ["hva"]
