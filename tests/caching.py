"""Lets many tests share one launch of ranks, whether or not it succeeds."""

from functools import cache, wraps

import pytest


def once(launch):
    """Like `functools.cache`, but after a failure the other tests fail without a launch each."""
    cached, failures = cache(launch), {}

    @wraps(launch)
    def shared(*arguments):
        if arguments in failures:
            pytest.fail(f"an earlier test's launch failed: {failures[arguments]}", pytrace=False)
        try:
            return cached(*arguments)
        except (Exception, pytest.fail.Exception) as error:  # The second is pytest's time limit.
            failures[arguments] = str(error).strip().rpartition("\n")[2]
            raise

    return shared
