"""Starts and watches the ranks of one trial."""
