# The base decides the device. Debian gets CPU builds of MXNet and Horovod. For a GPU, NVIDIA's MXNet image
# brings both, because no wheel of MXNet drives a card newer than Ampere.
ARG BASE_IMAGE=debian:bookworm-20250520-slim
FROM ${BASE_IMAGE}

COPY docker/host /opt/build/host
COPY docker/runner /opt/build/runner
RUN sh /opt/build/host/with-settings apt ca-certificates g++ ibverbs-providers perftest python3-dev python3-venv \
    && sh /opt/build/runner/install

COPY docker/mxnet-horovod/install docker/mxnet-horovod/*.txt /opt/build/mxnet/
RUN sh /opt/build/mxnet/install

COPY docker/mxnet-horovod/verify /opt/build/mxnet/
RUN sh /opt/build/mxnet/verify

ENV PATH=/opt/stack/bin:${PATH} \
    TRAINMARK_PYTHON=/opt/stack/bin/python \
    TRAINMARK_STACK=mxnet-horovod

# Last and alone, so that a change to a script rebuilds in seconds.
COPY . /opt/trainmark
