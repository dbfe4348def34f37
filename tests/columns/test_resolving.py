"""What a spec may say of columns and statistics."""

import dataclasses
import json

import dp_accounting
import pytest
from google.protobuf import text_format

import task_builder
from task_builder.api.check import run_front_end
from task_builder.models.privacy_record import record_fields
from task_builder.privacy.totals import simulated
from task_builder.spec.statistics import ColumnStatistics, Count, Estimate, Statistics
from task_builder.targets.nvflare.rules import identity
from tests.columns import tasks

SITES = task_builder.Options(targets=["nvflare"])


def refusal(spec, options=None):
    with pytest.raises(task_builder.InputError) as caught:
        task_builder.check(spec, options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('columns { name: "a" }', "nothing says what it holds"),
        ("columns { min: 0 max: 1 }", "name is missing"),
        ('columns { name: "a" min: 0 }', "max is missing"),
        ('columns { name: "a" min: 1 max: 1 }', "max is 1, but min is 1"),
        ('columns { name: "a" min: 0 max: 1 mean: 2 }', "outside the column's range"),
        ('columns { name: "a" min: 0 max: inf }', "out of range"),
        ('columns { name: "a" min: 0 max: 1 categories: "x" }', "both min and categories"),
        ('columns { name: "a" categories: ["1", "1.0"] }', "which are the same"),
        ('columns { name: "a" categories: ["x", "y"] max_categories: 1 }', "less than the 2 categories"),
        ('columns { name: "a" max_categories: 5 }', "categories is missing"),
        ('columns { name: "a" frequent_words: 5 }', "only for mode: STATISTICS"),
        ('columns { name: "a" sequence_length: 5 vocabulary: "o\'er" }', "never gives as one word"),
        (tasks.AGE * 2, "also an earlier column"),
        (f'{tasks.AGE} label_column: "age"', "also the label_column"),
        (f'{tasks.AGE} input_columns: "b"', "cannot stand beside data.columns"),
        (f'{tasks.AGE} fill_missing {{ column: "age" value: "0" }}', "not a number in the range"),
        (f'{tasks.SEX} fill_missing {{ column: "sex" value: "Male" }}', "a place of their own"),
        (f'{tasks.AGE} statistics: "absent.json"', "there is no such file"),
    ],
)
def test_a_bad_column_is_named(data, message):
    assert message in refusal(tasks.training_spec(data))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tasks.statistics_spec(""), "data.columns is missing, but STATISTICS needs it"),
        (tasks.statistics_spec(privacy=""), "max_examples_per_participant is missing"),
        (tasks.statistics_spec(tasks.NOTE, "type: BLT"), "gives each round independent noise"),
        (tasks.statistics_spec('columns { name: "a" frequent_words: 1 alphabet: "aB" }'), 'has "B"'),
        (tasks.statistics_spec('columns { name: "a" frequent_words: 1 alphabet: "aa" }'), "each once"),
        (
            tasks.statistics_spec(more="policies { model_release_policy { num_max_training_rounds: 7 } }"),
            'finding words of 7 letters in "town" takes 8 rounds',
        ),
        (tasks.statistics_spec(more='targets: "odp"'), "leave odp out"),
        (tasks.statistics_spec(privacy="unit: RECORD"), "cannot be built for"),
    ],
)
def test_a_bad_statistics_task_is_named(spec, message):
    assert message in refusal(spec)


@pytest.mark.parametrize("privacy", ["max_examples_per_participant: 5", "unit: RECORD"])
def test_epsilon_is_dp_accountings_and_the_resolved_spec_is_the_same_task(privacy):
    spec = tasks.statistics_spec(
        privacy=privacy, goal=5000, more="policies { model_release_policy { dp_target_epsilon: 1 } }"
    )
    report = task_builder.check(spec, dataclasses.replace(SITES, strict=True))
    accountant = dp_accounting.pld.PLDAccountant()
    accountant.compose(dp_accounting.GaussianDpEvent(report.privacy.noise_multiplier), 8)
    assert report.task.rounds == 8 and report.privacy.verdict == report.privacy.GUARANTEED
    assert report.privacy.epsilon == pytest.approx(accountant.get_epsilon(report.privacy.delta), rel=1e-3)
    assert "rounds of statistics" in report.privacy.summary and not report.HasField("applied_algorithms")
    first = run_front_end(spec, SITES, None).resolution
    again = run_front_end(first.config, dataclasses.replace(SITES, strict=True), None).resolution
    assert again.task == first.task


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("min: 10", "min: 9"), ("max: 90.0", "max: 90 bins: 3"), ('"age"', '"size"'), ('"Male"', '"M"')),
        *(("max_categories: 4", "max_categories: 5"), ("frequent_words: 8", "frequent_words: 9")),
        *(("longest_word: 5", "longest_word: 4"), ("max_prefixes: 16", 'max_prefixes: 16 alphabet: "ab"')),
        *(("max_prefixes: 16", "max_prefixes: 17"), ("sequence_length: 4", "sequence_length: 5")),
        ("participant: 20", "participant: 21"),
    ],
)
def test_sums_that_mean_something_else_have_another_ledger(old, new):
    text = text_format.MessageToString(tasks.statistics_spec())
    specs = (text_format.Parse(each, task_builder.TaskConfig()) for each in (text, text.replace(old, new)))
    first, second = (run_front_end(spec, SITES, None).resolution.task for spec in specs)
    assert identity(first, {}, "") != identity(second, {}, "")


@pytest.mark.parametrize("field", ["mean: 20", "deviation: 3", 'vocabulary: "b"'])
def test_so_does_a_model_whose_inputs_do(field):
    column = 'sequence_length: 2 vocabulary: "a"' if "vocabulary" in field else "min: 0 max: 99"
    specs = (tasks.training_spec(f'columns {{ name: "a" {column} {more} }}') for more in ("", field))
    first, second = (run_front_end(spec, SITES, None).resolution.task for spec in specs)
    assert identity(first, {}, "") != identity(second, {}, "")


def write_statistics(path, *, real=True, error=0.1, options=None):
    """As `export` does for a server's checkpoint."""
    spec = tasks.statistics_spec(more="policies { model_release_policy { dp_target_epsilon: 1 } }")
    (task,) = task_builder.check(spec, options).privacy.tasks
    words = (Count(9, 1, "the"), Count(5, 1, "king"))
    columns = (
        ColumnStatistics(name="age", min=10, max=90, mean=Estimate(44, error), deviation=Estimate(20, error)),
        ColumnStatistics(name="town", categories=(Count(9, 1, "Oslo"),), unlisted_categories=words),
        ColumnStatistics(name="note", words=words, alphabet="abc"),
    )
    record = record_fields([task if real else simulated(task)])
    path.write_text(
        Statistics(population_name="survey", rounds=8, columns=columns, privacy_record=record).to_json()
    )
    return task


def fed(path, total="dp_total_epsilon: 3"):
    data = f"""statistics: {json.dumps(str(path))} columns {{ name: "age" }}
        columns {{ name: "town" max_categories: 2 }} columns {{ name: "note" sequence_length: 3 }}"""
    return tasks.training_spec(
        data, f"policies {{ model_release_policy {{ dp_target_epsilon: 2 {total} }} }}"
    )


def test_statistics_fill_in_the_columns_and_their_epsilon_counts_unasked(tmp_path):
    earlier = write_statistics(path := tmp_path / "statistics.json")
    age, town, note = run_front_end(fed(path), task_builder.Options(), None).resolution.task.data.columns
    assert (age.minimum, age.maximum, age.center, age.scale, age.fill) == (10, 90, 44, 20, 44)
    assert (town.tokens, town.width, note.tokens) == (("oslo", "the"), 4, ("the", "king"))
    privacy = task_builder.check(fed(path)).privacy
    accountant = dp_accounting.pld.PLDAccountant()
    for task in privacy.tasks:
        accountant.compose(dp_accounting.GaussianDpEvent(1 / task.cost.mu))
    assert [task.id for task in privacy.tasks[:-1]] == [earlier.id] and privacy.verdict == privacy.GUARANTEED
    assert 2.1 < privacy.total_epsilon == pytest.approx(accountant.get_epsilon(privacy.delta), rel=1e-3)
    assert "dp_total_epsilon is missing" in refusal(fed(path, total=""))


def test_simulated_statistics_make_the_verdict_conditional(tmp_path):
    write_statistics(path := tmp_path / "statistics.json", real=False)
    privacy = task_builder.check(fed(path, total="")).privacy
    assert privacy.verdict == privacy.CONDITIONAL and "was a simulation" in privacy.why_no_total


def test_a_resolved_spec_takes_no_other_tasks_epsilon_for_its_values(tmp_path):
    write_statistics(path := tmp_path / "statistics.json", real=False)
    resolved = run_front_end(fed(path, total=""), task_builder.Options(), None).resolution.config
    task_builder.check(resolved)
    write_statistics(path)
    assert "statistics_task says that" in refusal(resolved)
    resolved.data.ClearField("statistics")
    assert "statistics_task says that" in refusal(resolved)


@pytest.mark.parametrize(
    ("stated", "message"), [("", "so large a dp_delta needs it"), ("records_per_site: 500", "above 1/500")]
)
def test_a_records_delta_is_held_to_the_records(stated, message):
    more = "policies { model_release_policy { dp_delta: 0.01 } }"
    assert message in refusal(
        tasks.statistics_spec(privacy=f"unit: RECORD population_size: 30 {stated}", more=more), SITES
    )


def test_a_task_that_the_noise_swamps_gets_a_warning():
    (found,) = task_builder.check(tasks.statistics_spec()).diagnostics
    assert "a count's standard error" in found.message and "participants to be found" in found.message


def test_a_mean_that_is_lost_in_the_noise_is_not_used(tmp_path):
    write_statistics(path := tmp_path / "statistics.json", error=30)
    checked = run_front_end(fed(path), task_builder.Options(), None)
    assert checked.resolution.task.data.columns[0].center == 50
    assert "lost in the noise" in checked.warnings.found[0].message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1,\n  "pop', '"format_version": 2,\n  "pop', "upgrade task_builder"),
        ('"privacy_record"', '"other"', "damaged"),
        ('"tasks"', '"other"', "privacy record cannot be read"),
        ('"value": 44', '"value": NaN', "damaged"),
        ('"name": "king"', '"name": 7', "damaged"),
        ('"device"', '"record"', "protects a record, and this one a device"),
    ],
)
def test_statistics_that_cannot_be_counted_are_refused(tmp_path, old, new, message):
    write_statistics(path := tmp_path / "statistics.json")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert message in refusal(fed(path))
