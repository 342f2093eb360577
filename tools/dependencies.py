"""What a list of requirements calls for, as far as the installed distributions tell."""

import importlib.metadata
from collections.abc import Collection, Iterable, Mapping

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def needed_versions(
    requirements: Iterable[str],
    *,
    extra: str = "",
    without: Collection[str] = (),
    markers: Mapping[str, str] = {},
) -> dict[str, str | None]:
    """Each distribution that is needed, directly or not, and its version if it is installed.

    Those in `without` are left out, with all that only they need. `markers` describe another
    machine, in the terms of a requirement's environment markers.
    """
    versions: dict[str, str | None] = {}
    seen = set()
    pending = [(text, extra) for text in requirements]
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate({**markers, "extra": extra})
        if name in without or not applies:
            continue
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
            continue
        versions[name] = distribution.version
        for wanted in {"", *requirement.extras}:
            if (name, wanted) not in seen:
                seen.add((name, wanted))
                pending += [(text, wanted) for text in distribution.requires or ()]
    return versions
