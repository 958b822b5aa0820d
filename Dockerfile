# Follows the conventions of TGI's image: arguments go to `halfbyte serve`, the port is 80, downloads
# are kept in /data, and the model is /repository unless MODEL_ID or an argument names another.
#
#   docker build -t halfbyte .
#   docker build -t halfbyte:cuda --target cuda .
#   docker build -t halfbyte:cuda --target cuda --build-arg CUDA=12.6 .   # drivers before 580

FROM python:3.12-slim-bookworm AS wheel
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM python:3.12-slim-bookworm AS base
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir /wheel/*.whl
ENV PORT=80 \
    MODEL_ID=/repository \
    HF_HOME=/data \
    HF_HUB_DISABLE_TELEMETRY=1
EXPOSE 80
# The address is a flag because container runtimes overwrite HOSTNAME. A later flag replaces it.
ENTRYPOINT ["halfbyte", "serve", "--host", "0.0.0.0"]

# PyTorch's wheels bring the CUDA libraries, and Triton compiles its launchers with gcc.
FROM base AS cuda
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# The CUDA version of PyTorch's build. Without one, it is PyPI's.
ARG CUDA
RUN if [ -n "$CUDA" ]; then \
      pip install --no-cache-dir torch --index-url "https://download.pytorch.org/whl/cu$(echo "$CUDA" | tr -d .)"; \
    fi
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(ls /wheel/*.whl)[cuda]"
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Last, so that it is the default.
FROM base AS cpu
