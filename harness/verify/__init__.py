"""`harness verify`: checks both promises on a few steps of the user's own trial."""
