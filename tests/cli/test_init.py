"""What `init` puts in a spec, which is published with its task."""

import json
import pathlib

import pytest
import tensorflow as tf

import task_builder
from task_builder import InputError, cli
from task_builder.spec.text.reading import read_spec

pytestmark = pytest.mark.slow
layers = tf.keras.layers
PATIENTS = "user,age,lab,diagnosis\nu1,61,7351,lupus\nu2,47,,asthma\nu3,55,,asthma\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tf.keras.Sequential([layers.Input([2]), layers.Dense(2)]).save("model.keras")


@pytest.fixture
def init(capfd):
    """Gives the spec, or None, and what was said about it."""

    def init(table, *flags):
        (spec := pathlib.Path("spec.textproto")).unlink(missing_ok=True)
        if table:
            pathlib.Path("data").write_text(table)
        status = cli.run(["init", "--saved_model=model.keras", *(["--data=data"] if table else []), *flags])
        assert status == (0 if spec.exists() else 2)
        return spec.read_text() if spec.exists() else None, capfd.readouterr().err

    return init


def test_tables_with_other_values_give_the_same_spec(init):
    spec, said = init(PATIENTS)
    assert spec == init("user,age,lab,diagnosis\nu7,,12,flu\nu8,33,14,gout\n")[0]
    assert 'input_columns: ["age", "lab"]' in spec and "State the label" in spec and "# fill_missing" in spec
    assert '"diagnosis" need class_names' in said and '"lab" need fill_missing' in said


def test_public_data_gives_class_names_and_means(init):
    init(PATIENTS, "--public_data")
    config = read_spec("spec.textproto").config
    assert config.model.class_names == ["asthma", "lupus"]
    assert [(each.column, each.value) for each in config.data.fill_missing] == [("lab", "7400")]
    assert "--public_data needs --data" in init(None, "--public_data")[1]


@pytest.mark.parametrize(
    ("rows", "outputs", "field"),
    [
        ("u1,61,3,lupus\nu2,47,5,asthma", 2, "class_names"),
        ("u1,61,3,1\nu2,47,5,2", 2, "class_names"),
        ("u1,61,3,1\nu2,47,5,2", 1, "class_names"),
        ("u1,61,3,-1\nu2,47,5,1", 1, "class_names"),
        ("u1,61,,0\nu2,47,5,1", 2, "fill_missing"),
    ],
)
def test_a_spec_that_lacks_what_the_table_needs_does_not_train(init, rows, outputs, field):
    last = layers.Dense(outputs, "sigmoid" if outputs == 1 else None)
    tf.keras.Sequential([layers.Input([2]), last]).save("model.keras")
    assert f"need {field}" in init(f"user,age,lab,diagnosis\n{rows}", "--clients=2")[1]
    with pytest.raises(InputError, match=field):
        bundle = task_builder.build("spec.textproto", task_builder.Options(targets=["tff"]))
        task_builder.simulate(bundle, "data")


@pytest.mark.parametrize(
    "table",
    [
        "janedoe,Leeds,nurse,61,7351,lupus\njohnroe,York,cook,47,12,asthma\n",
        "janedoe,Leeds,y,61,7351,lupus\njohnroe,York,n,47,12,asthma\n",
        "johnroe,York,47,12,asthma\njanedoe,Leeds,NA,pending,lupus\nann,Hull,30,14,flu\n",
        "janedoe,unknown,pending,lupus\njohnroe,47,12,lupus\nann,30,14,flu\n",
        json.dumps({"janedoe": {"age": 61, "lab": 3}, "johnroe": {"age": 47, "lab": 5}}),
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(init, table):
    spec, said = init(table)
    assert spec is None and "may be a row of data" in said


def test_a_table_with_no_header_gets_names_for_its_places(init):
    spec, said = init("50.5,120,0\n51.5,?,1\n52.5,124,0\n")
    assert 'label_column: "column_3"' in spec and 'input_columns: ["column_1", "column_2"]' in spec
    assert "50.5" not in spec and "fill_missing" in said


def test_the_guessed_label_fits_the_loss(init):
    rows = (
        f"{i % 2},{20 + 3 * i},{5.5 + i},{kind}" for i, kind in enumerate(["Gold", "Silver", "Bronze"] * 2)
    )
    assert 'label_column: "renewed"' in init("\n".join(["renewed,age,spend,class", *rows]))[0]


def test_a_stated_column_vouches_for_the_header(init):
    table = "400,410,kind\n1.5,2.5,0\n0.5,3.5,1\n"
    assert init(table)[0] is None
    assert 'input_columns: ["400", "410"]' in init(table, "--label_column=kind")[0]


@pytest.mark.parametrize("flags", [[], ["--clients=100"]])
def test_init_weakens_no_guarantee(init, flags):
    assert ("# exact_metrics: true" in init(None, *flags)[0]) == bool(flags)
    config = read_spec("spec.textproto").config
    assert config.differential_privacy.metrics_share == 0.1
    assert not (config.differential_privacy.exact_metrics or config.policies.model_release_policy.dp_delta)
    report = task_builder.check("spec.textproto")
    assert report.privacy.delta == pytest.approx(1 / 3e6) and not report.privacy.not_covered


def test_an_adapted_layer_is_for_the_author_to_declare(init):
    scaling = layers.Normalization(mean=[50, 9], variance=[99, 4], name="scaling")
    tf.keras.Sequential([layers.Input([2]), scaling, layers.Dense(2)]).save("model.keras")
    spec, said = init(PATIENTS, "--public_data")
    assert "'scaling'" in said and not read_spec("spec.textproto").config.model.adapted_to_public_data
    with pytest.raises(InputError, match="adapted_to_public_data"):
        task_builder.build("spec.textproto")
    pathlib.Path("spec.textproto").write_text(spec.replace("# adapted_to", "adapted_to"))
    assert task_builder.build("spec.textproto", task_builder.Options(targets=["tff"])).has("tff")


def test_a_model_that_hashes_text_gets_no_target_with_a_condition(init):
    hashing = [layers.Input([1], dtype="string"), layers.Hashing(8), layers.Embedding(8, 2), layers.Flatten()]
    tf.keras.Sequential(hashing).save("model.keras")
    init(None)
    assert read_spec("spec.textproto").config.targets == ["tff", "nvflare"]
    assert task_builder.build("spec.textproto").has("nvflare")
