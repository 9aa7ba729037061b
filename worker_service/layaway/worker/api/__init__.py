"""The gRPC service. In the worker, only this package and `upstream` import protobuf."""
