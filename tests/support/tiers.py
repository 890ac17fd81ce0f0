"""A pytest plugin that sorts a test's cases into tiers by the names in its `cases` marker."""

from fnmatch import fnmatchcase

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Apply the marker here, where all cases of a test are known even if the command line selects only one."""
    collected = yield
    if not (isinstance(collected, list) and collected):
        return collected
    if marker := collected[0].get_closest_marker("cases"):
        _assign_tiers(collected, *marker.args, **marker.kwargs)
    return collected


def _assign_tiers(items, *, usual=(), slow=()):
    """Leave the `usual` cases unmarked, mark the `slow` ones, and mark all others as `long`."""
    test = items[0].originalname
    names = [item.callspec.id for item in items]
    for pattern in (*usual, *slow):
        if not any(fnmatchcase(name, pattern) for name in names):
            pytest.fail(f"{test} has no case {pattern!r}. Its cases are {names}.", pytrace=False)

    for item, name in zip(items, names, strict=True):
        if item.get_closest_marker("slow") or item.get_closest_marker("long"):
            pytest.fail(f"{test} has a `cases` marker, so remove its `slow` or `long` marker.", pytrace=False)
        if not _matches(name, usual):
            item.add_marker("slow" if _matches(name, slow) else "long")


def _matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)
