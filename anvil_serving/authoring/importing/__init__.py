"""`recipe import`: from a Compose file, a `docker run` line or a container to a recipe."""
