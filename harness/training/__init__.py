"""The trial, its context, and the loop that runs it on every rank."""
