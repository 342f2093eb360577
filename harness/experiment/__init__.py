"""Runs an experiment: checks it, trains its trials in their folders, and shows how they went."""
