"""What runs a serve: one protocol, with Docker and host processes behind it."""
