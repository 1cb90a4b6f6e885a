"""Progress bars."""

from collections.abc import Iterable

from tqdm.auto import tqdm


def track_progress[T](items: Iterable[T], description: str, enabled: bool, delay: float = 0) -> Iterable[T]:
    """Wrap `items` in a progress bar that appears after `delay` seconds."""
    return tqdm(items, desc=description, delay=delay) if enabled else items
