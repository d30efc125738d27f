# From the repository's root, for linux/amd64 or linux/arm64:
#   docker build -f deploy/Dockerfile --target aggregator -t sedna-like-aggregator:0.2.0 .
#   docker build -f deploy/Dockerfile --target worker -t sedna-like-worker:0.2.0 .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS slim
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/venv
COPY constraints.txt deploy/requirements-slim.txt /opt/
RUN pip install -c /opt/constraints.txt -r /opt/requirements-slim.txt

FROM slim AS wheel
COPY pyproject.toml README.md LICENSE /source/
COPY sedna_like /source/sedna_like
RUN pip wheel --no-deps --wheel-dir /opt/wheel /source

FROM slim AS aggregator
COPY deploy/requirements-aggregator.txt /opt/
RUN pip install -c /opt/constraints.txt -r /opt/requirements-aggregator.txt
COPY --from=wheel /opt/wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV HOME=/tmp
WORKDIR /tmp
ENTRYPOINT ["sedna-like"]

FROM slim AS worker
# Every extra that a site or a server can need. For a smaller image, give fewer with --build-arg.
ARG EXTRAS=edge,excel,http,images,parquet,privacy,text,torch
COPY --from=wheel /opt/wheel /opt/wheel
RUN pip install -c /opt/constraints.txt "$(echo /opt/wheel/*.whl)[${EXTRAS}]"
USER 65532:65532
ENV HOME=/tmp
WORKDIR /tmp
ENTRYPOINT ["sedna-like"]
