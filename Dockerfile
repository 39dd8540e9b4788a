# CUDA 12 comes from the wheels, so the host needs only a driver (525 or later) and the NVIDIA container toolkit.
# A CUDA base image would put a second copy of the libraries on LD_LIBRARY_PATH, which JAX would load instead.
FROM python:3.12-slim-bookworm

# NCCL loads these for InfiniBand and RoCE. Without them it falls back to TCP in silence.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

# The host's GPUs that the container gets are chosen by `docker run --gpus`, or by Kubernetes.
# Inside a container, only a published port lets anyone in, so the server listens on all addresses.
ENV JAXSERVE_HOST=0.0.0.0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    PYTHONUNBUFFERED=1

WORKDIR /src
# Dependencies first, so that a change to the source does not download gigabytes again.
COPY requirements.lock ./
RUN grep -E '#.* (serve|cuda12)( |$)' requirements.lock > requirements.txt && pip install --no-deps -r requirements.txt
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY jaxserve jaxserve
COPY pallas_kernels pallas_kernels
# The compiler is needed only here, to build the CPU's kernels.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && pip install --no-build-isolation -c requirements.lock ".[cuda12]" \
    && apt-get purge -y --auto-remove g++ \
    && rm -rf /var/lib/apt/lists/*

# Only /cache and /tmp are written to, so the root may be read-only. Group 0 is for clusters that choose the user.
# A volume that is mounted under /root/.cache, as vLLM's commands do, follows the link.
RUN useradd --uid 1000 --gid 0 --home-dir /cache --no-create-home jaxserve \
    && install -d -o 1000 -g 0 -m 775 /cache /cache/huggingface /cache/jaxserve \
    && rm -rf /root/.cache && ln -s /cache /root/.cache
ENV HOME=/cache XDG_CACHE_HOME=/cache
VOLUME ["/cache", "/tmp"]
USER 1000:0
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["jaxserve", "serve"]
