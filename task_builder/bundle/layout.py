"""The names of a bundle's files. Each target has a folder named for it as well."""

from task_builder.runtime.round import graphs

MANIFEST = "manifest.json"
SPEC = "spec.textproto"
REPORT_TEXT = "report.textproto"
REPORT_JSON = "report.json"
REPORT_HTML = "report.html"
PRIVACY_RECORD = "privacy_record.json"  # What the targets name their checkpoints with.
PRIVACY_PLAN = "privacy_plan.json"  # Only if the task has a guarantee.
MODEL = "model"
ROUNDS = "rounds"

# The folders under rounds/, tff/ and odp/.
TRAINING, EVALUATION = graphs.TRAINING, graphs.EVALUATION

ODP_TASK = "task.textproto"
ODP_PLAN = "plan.pb"
ODP_CLIENT_PLAN = "client_only_plan.pb"
ODP_CHECKPOINT = "checkpoint.ckp"
DEVICE_TERMS = "edge/app/task/litert/terms.json"  # Of a task with a guarantee.
