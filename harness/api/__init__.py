"""What the commands and `harness.run` do, for a native project or one of Determined's."""
