"""Finds what keeps a trial from being exact, and says so once. An exact trial hears nothing."""
