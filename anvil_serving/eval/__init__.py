"""Qualifying and measuring a mode: preflight, benchmark, campaign, report."""
