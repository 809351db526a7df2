# Untried: this image has never been built.
#   docker build -t swapper .        (for a CPU: --build-arg BASE=ghcr.io/ggml-org/llama.cpp:server)
#   docker run --gpus all -p 127.0.0.1:8080:8080 -v ~/models:/models -v swapper:/data swapper
ARG BASE=ghcr.io/ggml-org/llama.cpp:server-cuda
FROM ${BASE}

# uv brings a Python that is new enough, whatever the base image has.
COPY --from=ghcr.io/astral-sh/uv:latest /uv /usr/local/bin/uv
COPY pyproject.toml README.md /src/
COPY swapper /src/swapper
RUN UV_PYTHON_INSTALL_DIR=/opt/python uv venv --python 3.12 /opt/swapper \
    && uv pip install --no-cache --python /opt/swapper /src \
    && rm -r /src

# The base image would have each model's server listen on all addresses.
ENV PATH=/opt/swapper/bin:/app:$PATH \
    LLAMA_ARG_HOST=127.0.0.1 \
    LD_LIBRARY_PATH=/app:$LD_LIBRARY_PATH \
    XDG_CACHE_HOME=/data/cache \
    XDG_STATE_HOME=/data/state
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["swapper"]
CMD ["serve", "/models", "--listen", ":8080"]
