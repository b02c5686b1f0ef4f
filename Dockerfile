# The image for the kubernetes provider: docker build -t obsray .
# Build your own FROM it to add your packages, or pass --build-arg EXTRAS=kubernetes,serve,data.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY obsray obsray
COPY exporters exporters
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM python:${PYTHON}-slim
ARG EXTRAS=kubernetes
RUN --mount=from=build,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(ls /wheel/obsray-*.whl)[${EXTRAS}]" \
    && useradd --create-home --uid 1000 obsray
USER 1000
WORKDIR /home/obsray
ENV HOME=/home/obsray OBSRAY_HOME=/home/obsray/history PYTHONUNBUFFERED=1
EXPOSE 6379 8265
CMD ["obsray", "--help"]
