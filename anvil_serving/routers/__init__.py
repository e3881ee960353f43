"""One protocol, and a client for each kind of router."""
