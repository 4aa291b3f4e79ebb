# The image of scripts/build-image, for those who build with Docker or podman: see docs/hosts.md.
ARG BASE=debian:trixie-slim
FROM --platform=$BUILDPLATFORM $BASE AS build
ARG TARGETARCH
COPY . /source
RUN /source/scripts/build-image ${TARGETARCH:+--arch $TARGETARCH} --tree /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/sbin:/usr/bin LANG=C.UTF-8 container=oci
ENTRYPOINT ["pktrace"]
