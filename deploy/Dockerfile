# From the project's root: docker build -f deploy/Dockerfile -t raykorn:0.2.0 .
FROM python:3.11-slim
RUN --mount=target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source[kubernetes]'
USER 10001
ENTRYPOINT ["raykorn"]
