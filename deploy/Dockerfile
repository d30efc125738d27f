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

# The operator runs from this image too, so it has the extra k8s.
FROM slim AS aggregator
RUN pip install -c /opt/constraints.txt kopf kubernetes PyYAML
COPY --from=wheel /opt/wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV HOME=/tmp
WORKDIR /tmp
ENTRYPOINT ["sedna-like"]

FROM slim AS worker
COPY --from=wheel /opt/wheel /opt/wheel
RUN pip install -c /opt/constraints.txt "$(echo /opt/wheel/*.whl)[http,images,privacy]"
USER 65532:65532
ENV HOME=/tmp
WORKDIR /tmp
ENTRYPOINT ["sedna-like"]
