# From the repository's root:  docker build -f triton_models/Dockerfile -t bicrcl-triton .
# 26.08 needs NVIDIA's driver R580 or later; for an older one, pass --build-arg TRITON_RELEASE=YY.MM.
ARG TRITON_RELEASE=26.08
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3
# What pip is to install for TensorRT, if the image's own version is missing from PyPI.
ARG TENSORRT_PACKAGE

COPY bicrcl /source/bicrcl
COPY export /source/export
COPY bench /source/bench
COPY triton_models /source/triton_models

# No PyTorch: serving, and building engines, need none. TensorRT's Python package must be of the
# same version as the library that Triton loads, or Triton would refuse its engines.
RUN python3 -m pip install --no-cache-dir -r /source/triton_models/requirements.txt \
        /source/triton_models "cuda-bindings>=12.8" \
        "${TENSORRT_PACKAGE:-tensorrt-cu${CUDA_VERSION%%.*}==${TRT_VERSION%%[-+]*}}" \
    && rm -r /source \
    && bicrcl-release --version

USER 1000:1000
ENV XDG_CACHE_HOME=/tmp/cache ORT_DISABLE_TELEMETRY=1
EXPOSE 8000 8001 8002
# All interfaces of the container's own network. `docker run -p 127.0.0.1:8000:8000` keeps it local.
CMD ["bicrcl-serve", "/bundle", "--triton", "/opt/tritonserver", "--host", "0.0.0.0"]
