# MinIO publishes no images any more. This one holds the package that the tests run on.

FROM mambaorg/micromamba:2 AS s3
RUN micromamba install --yes --name base --channel conda-forge minio-server curl
ENV PATH=/opt/conda/bin:$PATH
USER root
RUN install --directory --owner "$MAMBA_USER" /data
USER $MAMBA_USER
EXPOSE 9000
HEALTHCHECK --interval=2s --start-period=30s \
    CMD ["curl", "--fail", "--silent", "http://127.0.0.1:9000/minio/health/cluster"]
# A folder there is a bucket.
CMD ["sh", "-c", "mkdir -p /data/fusery && exec minio server --address 0.0.0.0:9000 /data"]
