"""The built-in router's server."""
