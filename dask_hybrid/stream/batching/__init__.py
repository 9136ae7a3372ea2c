"""Turning blocks of samples into batches."""
