"""Group images, directories or rows by a key."""

from collections import defaultdict
from collections.abc import Callable, Iterable


def group_by[Item, Key](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return `items` by key. The keys, and the items of each key, are in order of appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)
