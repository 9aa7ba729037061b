"""Adding a machine with one command: the router's side here, and the machine's in `machine`."""
