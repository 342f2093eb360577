"""Searches: which trials run, with which hyperparameters, and for how long."""
