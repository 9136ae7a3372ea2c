"""The error that the demo shows as a message, without a traceback."""


class Refusal(Exception):
    """Its text names the cause and the remedy."""
