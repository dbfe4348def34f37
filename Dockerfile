# The compiler, for machines that it does not run on. docs/install.md has the commands.
FROM python:3.11-slim-bookworm

COPY pyproject.toml README.md /source/
COPY task_builder /source/task_builder
# The first line stops a build for another processor, which would lack the compiler.
RUN python /source/task_builder/support/toolchain.py \
    && pip install --no-cache-dir "/source[gcs,nvflare]" \
    && pip install --no-cache-dir --no-deps tensorflow-federated==0.87.0 google-vizier==0.1.11

WORKDIR /project
ENTRYPOINT ["build_task"]
