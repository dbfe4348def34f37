"""The report as text for a terminal."""

from task_builder.proto.report_pb2 import TaskReport


def render_summary(report: TaskReport) -> str:
    return report.privacy.summary
