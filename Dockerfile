# One image for the API, the migration and both kinds of worker: PyTorch's wheels bring CUDA.
FROM python:3.12-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 NETLATHE_HOME=/var/lib/netlathe/home

WORKDIR /src
# Gigabytes that rarely change, in a layer of their own.
RUN pip install torch torchvision
COPY pyproject.toml README.md LICENSE ./
COPY engine engine
COPY service service
COPY worker worker
COPY migrations migrations
RUN pip install ".[s3]"

# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --create-home --home-dir /var/lib/netlathe netlathe
USER 10001
WORKDIR /var/lib/netlathe

EXPOSE 8000
CMD ["netlathe", "serve", "--host", "0.0.0.0"]
