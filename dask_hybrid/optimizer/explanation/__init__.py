"""What `explain` returns: the plan and its reasons, as text and as a picture."""
