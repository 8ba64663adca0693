# One image for both containers of a user's pod, so that Python is at the same path in each.
# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t NAME:TAG .

FROM node:20-bookworm-slim AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && python3 -m venv /build
COPY . /source
RUN JUPYTER_SANDBOX_PANEL=require /build/bin/pip wheel --no-deps --wheel-dir /wheel /source

FROM debian:bookworm-slim
# The Hub's major version, and the packages that kernels get.
ARG JUPYTERHUB="jupyterhub==5.*"
ARG PACKAGES="matplotlib pandas"
ENV PATH=/opt/jupyter-sandbox/bin:$PATH LANG=C.UTF-8
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl debian-archive-keyring git gpgv python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheel /tmp/wheel
RUN python3 -m venv /opt/jupyter-sandbox \
    && pip install --no-cache-dir /tmp/wheel/*.whl jupyterlab "$JUPYTERHUB" $PACKAGES \
    && rm -r /tmp/wheel

# Where gVisor comes from: its makers' `release`, or Debian's older `distribution`.
ARG RUNSC_SOURCE=release
RUN JUPYTER_SANDBOX_HOME=/tmp/state jupyter sandbox setup --runtimes-only --no-microvm --runsc-source "$RUNSC_SOURCE" \
    && cp -R /tmp/state/runtimes/runsc-*/. /usr/local/bin \
    && rm -r /tmp/state

RUN useradd --system --no-create-home jupyter-sandbox \
    && useradd --uid 1000 --gid 100 --create-home jovyan \
    && install -d -o jovyan -g 100 /home/jovyan/work
USER 1000:100
WORKDIR /home/jovyan
CMD ["jupyterhub-singleuser"]
