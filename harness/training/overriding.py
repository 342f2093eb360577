"""Changes one object's behaviour for a while, for code that cannot be given an argument."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give one object these attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
