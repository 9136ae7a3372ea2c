"""Text and HTML for people to read: figures, tables, and the templates of every page."""
