"""What users write (hybrid, step), and finding it again inside a task."""
