"""The ways in which an item is asked: weak, strong, swapped and crossed."""

from reasonscope.precompute.tasks.task import Conversation, Item


def conversation(item: Item, variant: str) -> Conversation | None:
    """Return the prompt of this variant of an item, or None if it has no such variant."""
    if variant == "swapped":
        return item.swapped.weak if item.swapped else None
    return {"weak": item.weak, "strong": item.strong, "crossed": item.crossed}[variant]


def as_asked(item: Item, variant: str) -> Item:
    """Return the item against which a reply to this variant is graded."""
    return item.swapped if variant == "swapped" and item.swapped else item
