"""From a Task and a model to audited round graphs."""
