"""Copies of the server on Ray Serve, which does the routing, health checks and autoscaling."""
