"""Builds Horovod for the installed torch, and tells whether an installed Horovod fits it.

Horovod's last release has no wheels and does not compile against today's torch as it stands.
Importing a module of this package imports neither torch nor Horovod.
"""
