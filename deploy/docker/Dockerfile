# From the repository's root:
#   docker build -f deploy/docker/Dockerfile --target expertd -t expertd .
#   docker build -f deploy/docker/Dockerfile --target expert -t expert --build-arg KIND=cuda12 .
# Each image has both programs: `expert status` is the daemon's probe.
ARG KIND=cpu

FROM debian:12-slim AS cpu-builder
FROM debian:12-slim AS cpu-base
FROM nvidia/cuda:12.9.1-devel-ubuntu24.04 AS cuda12-builder
FROM nvidia/cuda:12.9.1-runtime-ubuntu24.04 AS cuda12-base
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda13-builder
FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04 AS cuda13-base

# hadolint ignore=DL3006
FROM ${KIND}-builder AS packages
ARG KIND
COPY . /source
RUN /source/deploy/package --no-portable "$KIND" /packages

# hadolint ignore=DL3006
FROM ${KIND}-base AS installed
COPY --from=packages /packages/*.deb /packages/
# A new volume takes the owner of the folder that it is mounted on.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends /packages/*.deb ca-certificates curl ibverbs-providers \
    && rm -rf /packages /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/expertd expertd \
    && install -d -o expertd /run/expertd \
    && install -d -o expertd -m 0700 /var/lib/expertd
USER 10001
ENV HOME=/var/lib/expertd

FROM installed AS expertd
EXPOSE 7000
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["sh", "-c", "expert status --json --experts shm:/run/expertd/socket | grep -q '\"ready\": true'"]
ENTRYPOINT ["expertd", "--listen", "shm:/run/expertd/socket"]

FROM installed AS expert
ENV LLAMA_ARG_HOST=0.0.0.0
EXPOSE 8080
HEALTHCHECK --interval=10s --start-period=30m CMD ["curl", "-fs", "http://127.0.0.1:8080/health"]
ENTRYPOINT ["expert"]
CMD ["serve", "--help"]
