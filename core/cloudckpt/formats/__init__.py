"""Checkpoint file formats, read without their frameworks."""
