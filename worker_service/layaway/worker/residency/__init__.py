"""Which models are on the device, and their moves between COLD, WARM and ACTIVE."""
