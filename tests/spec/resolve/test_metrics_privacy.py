import task_builder
from task_builder.report.render.terminal import render_summary
from tests import builds


def checked(privacy="", training=10, evaluation=10, process="", more="", **options):
    spec = builds.make_spec(privacy=f"noise_multiplier: 0 {privacy}", process=process, more=more)
    spec.federated_learning.learning_process.runtime_config.report_goal = training
    spec.federated_learning.evaluation.report_goal = evaluation
    return task_builder.check(spec, task_builder.Options(**options))


def messages(report):
    return " ".join(each.message for each in report.diagnostics)


def test_the_report_names_a_metric_that_the_noise_makes_useless():
    report = checked("metrics_share: 0.1", 500, 500, 'metrics { name: "auc-roc" parameter: "class_id=0" }')
    assert [each.metric for each in report.privacy.metrics.standard_errors if each.useless] == [
        "auc-roc_class_id_0"
    ]
    assert "would make auc-roc_class_id_0 useless" in messages(report)
    assert "the noise makes it useless" in " ".join(render_summary(report).split())


def test_where_the_share_does_not_apply_nothing_is_said_to_be_covered():
    for report in (checked(more="mode: EVAL_ONLY"), checked("metrics_share: 0.1", skip_dp_aggregator=True)):
        assert report.privacy.verdict == report.privacy.NO_GUARANTEE and "no privacy guarantee" in messages(
            report
        )
        assert any("Evaluation metrics" in line for line in report.privacy.not_covered)
        assert not report.privacy.HasField("metrics")
    assert "metrics_cap is ignored" in messages(checked("metrics_cap: 3"))
