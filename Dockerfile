FROM python:3.14-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /src
COPY pyproject.toml uv.lock ./
# Extras besides `postgres`, separated by commas: docker build --build-arg EXTRAS=embed,bedrock .
ARG EXTRAS=
RUN uv export --frozen --no-dev --no-emit-project --quiet --output-file requirements.txt \
        $(printf -- '--extra=%s ' postgres $(echo "$EXTRAS" | tr , ' ')) \
    && python -m venv --without-pip /opt/trimtab \
    && pip --python /opt/trimtab install --no-cache-dir --requirement requirements.txt
COPY README.md LICENSE ./
COPY proxy proxy
RUN pip --python /opt/trimtab install --no-cache-dir --no-deps .

FROM python:3.14-slim
COPY --from=build /opt/trimtab /opt/trimtab
# A named volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --home-dir /data trimtab \
    && install -d -m 700 -o trimtab -g trimtab /data /data/backups /data/.cache /data/.config /data/.config/trimtab
ENV PATH=/opt/trimtab/bin:$PATH HOME=/data TRIMTAB_CONTAINER=1 \
    TRIMTAB_HOST=0.0.0.0 TRIMTAB_PORT=8787 TRIMTAB_DATA_DIR=/data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8787
# The start period allows for a migration, and ends at the first success.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD python -c "import http.client as h; c = h.HTTPConnection('127.0.0.1', $TRIMTAB_PORT); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"
ENTRYPOINT ["trimtab"]
CMD ["serve"]
