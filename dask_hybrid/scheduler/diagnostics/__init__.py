"""Showing what the scheduler learned and did: status, story, report and dashboard page."""
