"""The router: picks a worker for each request, and sees the reply through."""
