"""`layaway join`: the process that lends a machine's devices to a router."""
