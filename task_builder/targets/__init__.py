"""The back ends. Each has `emit(compiled: Compiled, folder: Path) -> Emitted`, and fills its folder of the bundle."""

# A target's name, and the module that has its `emit`. Modules are imported only when they are used.
TARGETS = {
    "tff": "task_builder.targets.tff_processes",
    "odp": "task_builder.targets.odp.emitting",
    "nvflare": "task_builder.targets.nvflare.emitting",
}
DEFAULT_TARGETS = ("tff", "odp")
