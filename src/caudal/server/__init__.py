"""`caudal serve`: the gateway, the decision service and the admin port, on uvicorn."""
