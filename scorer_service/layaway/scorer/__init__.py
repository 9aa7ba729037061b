"""The scorer: tells what kind of request has come."""
