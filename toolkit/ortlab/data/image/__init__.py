"""Pictures: how they are found, decoded, augmented and turned into a model's input."""

from ortlab.data.image.preparation import ImagePreparation
from ortlab.data.image.publishers import from_published, published

__all__ = ["ImagePreparation", "from_published", "published"]
