# From the top of the checkout: docker build -f deploy/Dockerfile -t cellmesh .
FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /src
COPY . .
RUN UV_PROJECT_ENVIRONMENT=/opt/cellmesh uv sync --locked --no-dev --all-extras --no-editable --compile-bytecode

FROM python:3.12-slim
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /var/lib/cellmesh --shell /usr/sbin/nologin cellmesh \
 && install -d -o cellmesh -g cellmesh -m 0750 \
    /var/lib/cellmesh /var/lib/cellmesh/home /var/lib/cellmesh/root /var/lib/cellmesh/blobs \
    /var/lib/cellmesh/services
COPY --from=build /opt/cellmesh /opt/cellmesh
ENV PATH=/opt/cellmesh/bin:$PATH CELLMESH_HOME=/var/lib/cellmesh/home PYTHONUNBUFFERED=1
# Numeric, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/cellmesh
EXPOSE 7400
ENTRYPOINT ["cellmesh"]
CMD ["cell", "--config", "/etc/cellmesh/cell.yaml"]
