"""The gRPC interface, generated from the .proto files beside it."""
