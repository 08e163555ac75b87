# The base needs Python 3.11 or later as `python3`, with venv.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/ce-gateway
WORKDIR /src
COPY . .
RUN /opt/ce-gateway/bin/pip install --no-cache-dir -c constraints.txt . \
    && /opt/ce-gateway/bin/pip uninstall -y pip setuptools \
    && mkdir /data

FROM ${BASE_IMAGE}
COPY --from=build /opt/ce-gateway /opt/ce-gateway
COPY --from=build --chown=10001:10001 /data /data
# The health check needs an admin listener, whatever the configuration file says.
ENV PATH=/opt/ce-gateway/bin:$PATH \
    CE_GATEWAY_DATA_DIR=/data \
    CE_GATEWAY_ADMIN__LISTEN=127.0.0.1:8936
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8935
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python3", "-I", "-S", "-c", "import http.client, os, sys; admin = http.client.HTTPConnection(os.environ['CE_GATEWAY_ADMIN__LISTEN'], timeout=4); admin.request('GET', '/healthz'); sys.exit(admin.getresponse().status != 200)"]
ENTRYPOINT ["ce-gateway"]
CMD ["run", "--config", "/etc/ce-gateway/gateway.toml"]
