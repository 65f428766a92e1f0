# The API's image and the worker's: docker build -f docker/Dockerfile --target api .

FROM python:3.11-slim AS server
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY client client
COPY compiler compiler
COPY registry registry
COPY workers workers
COPY api api
RUN pip install --no-cache-dir --constraint constraints.txt ".[server]"
RUN useradd --uid 10001 --user-group --create-home fusery
WORKDIR /home/fusery

FROM server AS api
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=5s --start-period=30s \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/readyz')"]
CMD ["fusery", "api", "--host", "0.0.0.0", "--port", "8000"]

FROM server AS worker
# NVRTC compiles for GPUs without one.
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[cuda]"
USER 10001:10001
HEALTHCHECK --interval=5s --start-period=60s \
    CMD ["sh", "-c", "find /tmp/alive -newermt '-15 seconds' | grep -q ."]
CMD ["fusery", "worker", "--alive-file", "/tmp/alive"]
