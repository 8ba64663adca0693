# image = "@cuda": CUDA 12.8 and PyTorch, for a kernel with `gpus`. The driver's libraries come from the host.
FROM nvidia/cuda:12.8.1-base-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH

# This release of PyTorch is built for the CUDA above. Later ones need a newer driver.
RUN python3 -m venv /opt/venv \
    && python -m pip install --no-cache-dir ipykernel ipywidgets matplotlib numpy pandas 'torch==2.8.*'
