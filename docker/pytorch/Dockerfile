# PyTorch's wheels bring CUDA, cuDNN and NCCL and also run on a CPU, so a plain Debian base serves both.
ARG BASE_IMAGE=debian:trixie-20250908-slim
FROM ${BASE_IMAGE}

COPY docker/host /opt/build/host
COPY docker/runner /opt/build/runner
# torch.compile needs the compilers and Python's headers. Without the verbs libraries NCCL uses sockets in silence.
# perftest gives `host` its loopback test.
RUN sh /opt/build/host/with-settings apt ca-certificates g++ ibverbs-providers perftest python3-dev python3-venv \
    && sh /opt/build/runner/install

# On the classic builder each step is one more pass over the whole image, so the small ones come before the large.
# Kubernetes' device plugins and the NVIDIA runtime put the driver's libraries in these folders.
ENV PATH=/opt/stack/bin:/usr/local/nvidia/bin:${PATH} \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRAINMARK_PYTHON=/opt/stack/bin/python

ARG LOCK=pytorch/requirements.txt
COPY docker/${LOCK} docker/pytorch/verify.py /opt/build/stack/
RUN python3 -m venv /opt/stack \
    && sh /opt/build/host/with-settings lock /opt/stack/bin/python /opt/build/stack/*.txt \
    && python /opt/build/stack/verify.py

# Last and alone, so that a change to a script rebuilds in seconds.
COPY . /opt/trainmark
