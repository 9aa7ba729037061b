"""Continuous batching: jobs, the plan of each step, and the thread that runs the steps."""
