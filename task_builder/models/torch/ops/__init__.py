"""ATen's ops in TensorFlow's, with PyTorch's own gradients at ties and edges."""

from task_builder.models.torch.ops import arithmetic, images, layers, shapes
from task_builder.models.torch.ops.table import OPS

__all__ = ["OPS", "arithmetic", "images", "layers", "shapes"]
