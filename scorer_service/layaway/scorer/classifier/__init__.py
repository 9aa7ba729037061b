"""The first tier: a linear classifier that costs a table look-up for each feature."""
