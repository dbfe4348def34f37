"""Rules that say an op again in TFLite built-ins. The table of them is in `table`."""

import tensorflow as tf

# What a rule returns: a tensor for each of the op's outputs, or None to leave the op alone.
Outputs = list[tf.Tensor] | None
