# The broker needs io_uring, so run the image with --security-opt seccomp=tuning/seccomp.json. See docs/install.md.
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo install --locked --path . --root /built

# The program alone, for `docker build --target binary --output DIR .`
FROM scratch AS binary
COPY --from=build /built/bin/millrace /

FROM debian:bookworm-slim
RUN groupadd --gid 10001 millrace \
    && useradd --uid 10001 --gid millrace --home-dir /var/lib/millrace --no-create-home millrace \
    && install -d -o millrace -g millrace -m 750 /var/lib/millrace
COPY --from=binary /millrace /usr/bin/
# The image's defaults are a file, because variables would override a file that is mounted in its place.
COPY packaging/docker/server.properties /etc/millrace/
ENV MILLRACE_CONFIG=/etc/millrace/server.properties
USER 10001:10001
WORKDIR /var/lib/millrace
VOLUME /var/lib/millrace
EXPOSE 9092
ENTRYPOINT ["millrace"]
CMD ["serve"]
