# Installs the wheel that `make wheel` left in dist/:
#
#     docker build --file deploy/Dockerfile --tag nybble dist
#
# The wheel holds CUDA's runtime, and NVIDIA's container toolkit brings the host's driver, so the image needs no CUDA.

# A wheel built with Python 3.10 or 3.11 needs that version here.
ARG PYTHON=3.12
FROM python:${PYTHON}-slim-trixie

# For --tensor-parallel-size. A wheel built with CUDA 12 takes nvidia-nccl-cu12.
ARG NCCL=nvidia-nccl-cu13
RUN --mount=type=bind,target=/wheels \
    pip install --no-cache-dir --root-user-action=ignore /wheels/nybble-*.whl "${NCCL}" \
    && useradd --uid 1000 --create-home nybble \
    && install --directory --owner nybble --group nybble /models

ENV HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
VOLUME /models
EXPOSE 8000
# Loopback cannot be reached from outside the container. `docker run --publish` decides who else can connect.
ENTRYPOINT ["nybble", "serve", "--host", "0.0.0.0"]
