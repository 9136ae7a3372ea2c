"""The error that the demo shows as a message, without a traceback."""


class DemoError(Exception):
    """A file, an option or a result that ends the demo. The text names the cause and the remedy."""
