# CUDA 12 comes from the wheels, so the host needs only a driver (525 or later) and the NVIDIA container toolkit.
# A CUDA base image would put a second copy of the libraries on LD_LIBRARY_PATH, which JAX would load instead.
FROM python:3.12-slim-bookworm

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
COPY pyproject.toml README.md LICENSE ./
COPY jaxserve jaxserve
COPY pallas_kernels pallas_kernels
RUN pip install --no-build-isolation -c requirements.lock ".[cuda12]"

WORKDIR /root
EXPOSE 8000
ENTRYPOINT ["jaxserve", "serve"]
