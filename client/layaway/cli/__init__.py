"""The `layaway` command."""
