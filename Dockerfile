FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && mkdir /data

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/outlast /usr/local/bin/outlast
COPY --from=build --chown=nonroot:nonroot /data /data
WORKDIR /data
VOLUME /data
# The server refuses these addresses until it is secured, or told --allow-anonymous.
ENV OUTLAST_LISTEN=0.0.0.0:7233 OUTLAST_HTTP_LISTEN=0.0.0.0:8233
EXPOSE 7233 8233
ENTRYPOINT ["/usr/local/bin/outlast"]
CMD ["serve"]
