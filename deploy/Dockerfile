# From the repository's root: docker build -f deploy/Dockerfile -t REPOSITORY:TAG .
FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package kerf-driver --package kerf-controller && cargo limiter && cargo hook

# The node's NVML is loaded into this image, and needs glibc.
FROM debian:bookworm-slim
COPY --from=build /src/target/release/kerf-driver /src/target/release/kerf-controller /usr/local/bin/
COPY --from=build /src/target/preload/libkerf.so /usr/local/lib/
COPY --from=build /src/target/preload/kerf-cdi-hook /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/kerf-driver"]
