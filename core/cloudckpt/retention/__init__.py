"""Pins, listing, removal and pruning: one protocol for every format."""
