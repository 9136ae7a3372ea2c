"""The rewrites of a planned graph that add or join tasks: cache points, and fusion."""
