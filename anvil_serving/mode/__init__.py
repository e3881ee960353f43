"""Changing the host: observe, plan, prove, apply, verify, recover."""
