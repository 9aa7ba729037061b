#!/bin/sh
# Writes the package layaway/example/gen/layaway/v1. Needs protoc, protoc-gen-go and protoc-gen-go-grpc.
set -eu
protos=${LAYAWAY_PROTOS:-../../../protos}
mkdir -p gen
protoc -I "$protos" --go_out=gen --go-grpc_out=gen "$protos"/layaway/v1/*.proto
