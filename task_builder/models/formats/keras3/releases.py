"""The releases of Keras 3 in which the same file began to compute something else."""

Release = tuple[int, ...]  # The major and the minor version.

MERGES_USE_MASKS = (3, 4)
IMAGE_LAYERS_DRAW_ONCE_PER_IMAGE = (3, 6)  # Before, a flip drew for each axis, and a contrast for the batch.
ATTENTION_IS_FUSED = (3, 7)  # Unless it has dropout or returns its scores.
ATTENTION_WITHOUT_ACTIVITY_LOSS = (3, 7)  # In this release alone.
ATTENTION_ERASES_MASKS = (3, 8)  # Those of its inputs, for every layer that reads them later.
SOFTMAX_ZEROES_MASKED = (3, 10)
GIVEN_MASK_IS_PASSED_ON = (3, 11)
SOFTMAX_ROUNDS_ITS_MASK = (3, 13)
ACTIVITY_LOSS_IS_A_MEAN = (3, 14)  # Over the batch. Before, it is the sum.
RECURRENCE_ENDS_MASKS = (3, 16)  # So does TimeDistributed.
STORED_TRAINING_COUNTS = (3, 16)  # Also for every layer that runs after the one that it was given to.

# Some of the above look like faults that Keras may mend. A later file that depends on one is refused.
LATEST = (3, 16)
