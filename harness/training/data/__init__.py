"""Cuts each global batch among the ranks, in an order that does not depend on how many they are."""
