# From the repository root: docker build -f deploy/Dockerfile -t hookrelay .

FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p hookrelay && strip target/release/hookrelay

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 hookrelay \
    && useradd --uid 10001 --gid 10001 --home-dir /data --shell /usr/sbin/nologin hookrelay \
    && install -d -o 10001 -g 10001 -m 700 /data
COPY --from=build /source/target/release/hookrelay /usr/local/bin/
COPY LICENSE /usr/share/doc/hookrelay/

# A hookrelay.toml is read from here, if there is one.
WORKDIR /etc/hookrelay
ENV HOOKRELAY_DATA=/data HOOKRELAY_LISTEN=0.0.0.0:8080
USER 10001:10001
VOLUME /data
EXPOSE 8080
# The command finds the relay on any port, with or without HTTPS, and fails if the store is down.
HEALTHCHECK --interval=30s --timeout=10s --start-period=90s CMD ["hookrelay", "status"]
ENTRYPOINT ["hookrelay"]
CMD ["serve"]
