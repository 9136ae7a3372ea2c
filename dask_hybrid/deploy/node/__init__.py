"""The workers of one machine: finding what it has, dividing it, and running their processes."""
