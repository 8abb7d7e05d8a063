"""Byte ranges of an object, read into their final memory."""
