"""What a .pt2 file may hold, what of it reaches a bundle, and the files that go back to PyTorch."""

import contextlib
import importlib
import json
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import task_builder
from task_builder import cli
from task_builder.models.loading import load_model
from task_builder.models.privacy_record import read_record
from task_builder.models.screening import refuse_unsafe_model
from task_builder.models.torch.archive import CONFIGS, MODEL, WEIGHTS, read_program
from task_builder.models.torch.ops import OPS
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import InputError
from tests import builds
from tools.torch_models import compare

pytestmark = pytest.mark.slow
FILES = pathlib.Path(__file__).parent / "saved_by_2_13"
SETTINGS = ModelSettings(None, "sparse_categorical_crossentropy", None, "y")
STORED = CONFIGS[WEIGHTS]


def members(name):
    """Without the archive's root, and with its JSON parsed."""
    with zipfile.ZipFile(FILES / f"{name}.pt2") as archive:
        found = {each.partition("/")[2]: archive.read(each) for each in archive.namelist()}
    return {key: json.loads(data) if key.endswith(".json") else data for key, data in found.items()}


def written(found, folder):
    with zipfile.ZipFile(path := folder / "changed.pt2", "w") as archive:
        for name, data in found.items():
            archive.writestr(f"any name/{name}", data if isinstance(data, bytes) else json.dumps(data))
    return path


def refusal(path, model_settings=SETTINGS):
    with pytest.raises(InputError) as caught:
        load_model(path, model_settings)
    return " ".join(f"{each.message}: {each.help}" for each in caught.value.diagnostics)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("custom_backward", "calls a custom autograd.Function, whose backward"),
        ("reversal_that_returns_its_input", "calls a custom autograd.Function"),
        ("training_batch_norm", "BatchNorm is in training mode in '1'"),
        ("unknown_ops", "lgamma in the module '1'; sort in the module '1'"),
        ("softmax_then_slice", "moves, picks or clamps the result of its last softmax"),
        ("all_frozen", "no trainable parameters: call requires_grad_(True)"),
    ],
)
def test_what_would_train_differently_is_refused(name, words):
    assert words in refusal(FILES / f"{name}.pt2")


def test_the_spec_must_name_the_loss():
    assert "holds no loss" in refusal(FILES / "mlp.pt2", ModelSettings(None, None, None, ""))


def first_stored(found):
    return next(iter(found[STORED]["config"].values()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda found: first_stored(found).update(use_pickle=True), "stored as a pickle"),
        (lambda found: first_stored(found).update(path_name="../../x"), "no sound place"),
        (lambda found: first_stored(found)["tensor_meta"]["strides"][0].update(as_int=10**6), "too short"),
        (lambda found: first_stored(found)["tensor_meta"]["sizes"][0].update(as_int=10**12), "limit"),
        (lambda found: found[MODEL]["schema_version"].update(major=9), "has schema 9."),
        (lambda found: found.pop(STORED), "from a PyTorch before 2.9"),
        (
            lambda found: found[MODEL]["graph_module"]["graph"]["nodes"][0].update(target="os.system"),
            "no translation",
        ),
    ],
)
def test_a_file_past_the_limits_is_refused(change, words, tmp_path):
    change(found := members("mlp"))
    path = written(found, tmp_path)
    assert words in refusal(path)
    with pytest.raises(InputError):
        refuse_unsafe_model(path)


def node(target, name, **arguments):
    inputs = [{"name": key, "arg": each} for key, each in arguments.items()]
    return {"target": target, "inputs": inputs, "outputs": [tensor(name)], "metadata": {}}


def tensor(name):
    return {"as_tensor": {"name": name}}


def ones(name, *shape):
    return node("torch.ops.aten.ones.default", name, size={"as_ints": shape})


def sliced(step):
    return node("torch.ops.aten.slice.Tensor", "b", self=tensor("a"), step={"as_int": step})


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([ones("a", 2**40), sliced(2)], "values for one example"),
        ([ones("a", 2**28), sliced(2)], "need tables of more than"),
        ([node("_operator.mul", "a", a={"as_string": "x"}, b={"as_int": 2**40})], "no size"),
        (
            [node("_operator.add", "a", a={"as_int": 1}, b={"as_int": 2})]
            + [node("_operator.mul", "a", a=tensor("a"), b=tensor("a"))] * 60,
            "no size",
        ),
        (
            [
                ones("a", 1, 2**20, 2),
                ones("b", 2**20, 2, 1),
                node(
                    "torch.ops.aten.conv1d.default",
                    "c",
                    input=tensor("a"),
                    weight=tensor("b"),
                    groups={"as_int": 2**19},
                ),
            ],
            "too many groups",
        ),
    ],
)
def test_a_few_ops_cannot_fill_the_memory(nodes, words, tmp_path):
    (found := members("mlp"))[MODEL]["graph_module"]["graph"]["nodes"][:0] = nodes
    assert words in refusal(written(found, tmp_path))


def test_a_graph_is_stopped_while_it_grows(monkeypatch):
    monkeypatch.setattr("task_builder.models.torch.ops.table.MAX_OPS", 100)
    assert "the op lstm in the module 'lstm' cannot be translated: the model takes more than" in refusal(
        FILES / "recurrent.pt2"
    )


def test_a_modules_temporary_file_is_not_named_in_its_bundle(tmp_path, monkeypatch):
    path = written(members("mlp"), tmp_path)
    monkeypatch.setattr(
        importlib.import_module("task_builder.api.build"), "as_pt2", lambda *_: contextlib.nullcontext(path)
    )
    (spec := tmp_path / "spec.textproto").write_text(compare._SPEC)
    options = task_builder.Options(skip_dp_check=True, targets=["tff"])
    bundle = task_builder.build(
        spec, options, model=object(), example_inputs=(), output_dir=tmp_path / "bundle"
    )
    assert not [
        each for each in bundle.path.rglob("*") if each.is_file() and b"changed.pt2" in each.read_bytes()
    ]


def test_no_row_path_or_code_in_the_file_is_run_or_reaches_a_bundle(tmp_path):
    class Payload:
        def __reduce__(self):
            return (pathlib.Path.touch, (tmp_path / "ran",))

    found, secret = members("mlp"), "private-words"
    found["data/sample_inputs/model.pt"] = pickle.dumps([Payload(), secret])
    found["extra/notes.txt"] = secret.encode()
    found[f"{WEIGHTS}/{first_stored(found)['path_name']}"] += (secret * 4).encode()
    found[MODEL]["guards_code"] = [f"open({str(tmp_path / 'ran')!r}, 'w') # {secret}"]
    found[MODEL]["graph_module"]["metadata"] = {"custom": secret}
    for node in found[MODEL]["graph_module"]["graph"]["nodes"]:
        node["metadata"] |= {"stack_trace": f'File "/{secret}/net.py"', "custom": secret}
    compare.stepped(
        written(found, tmp_path), compare.group(dict(np.load(FILES / "mlp.npz")), "data"), tmp_path
    )
    made = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "changed.pt2"]
    assert len(made) > 20 and not [path for path in made if secret.encode() in path.read_bytes()]
    assert not (tmp_path / "ran").exists()


def _leaves(item, trail=()):
    keys = item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ()
    return [trail, *(each for key in keys for each in _leaves(item[key], (*trail, key)))]


_TRAILS = [trail for trail in _leaves(members("cnn")) if trail and not {"metadata", "device"} & set(trail)]


@settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    trail=st.sampled_from(_TRAILS),
    value=st.sampled_from(
        [None, -1, 0, 3, 2**40, 1e400, "", "weight_0", [], {}, [[1]], True, b"", b"\xff" * 7]
    ),
    cut=st.none() | st.floats(0, 1),
)
def test_a_damaged_archive_loads_or_is_named(trail, value, cut, tmp_path):
    holder = found = members("cnn")
    for key in trail[:-1]:
        holder = holder[key]
    holder[trail[-1]] = None if trail[1:] and isinstance(value, bytes) else value
    data = (path := written(found, tmp_path)).read_bytes()
    if cut is not None and cut > 0.8:
        path.write_bytes(data[: int(5 * (cut - 0.8) * len(data))])
    with contextlib.suppress(InputError):
        assert load_model(path, SETTINGS).outputs


@pytest.mark.parametrize("name", ["tied_transformer", "half_precision", "frozen_batch_norm"])
def test_an_exported_pt2_has_the_trained_weights_and_no_rows(name, tmp_path):
    data = compare.group(dict(np.load(FILES / f"{name}.npz")), "data")
    after = compare.stepped(FILES / f"{name}.pt2", data, tmp_path)["litert"]
    program = read_program(tmp_path / "litert.pt2")
    for key, expected in after.items():
        stored = program.values[program.stored[key].place]
        np.testing.assert_array_equal(stored, expected.astype(stored.dtype))
    with zipfile.ZipFile(tmp_path / "litert.pt2") as archive:
        assert archive.read("model/data/sample_inputs/model.pt") == b""


@pytest.mark.parametrize("form", ["pt2", "safetensors"])
def test_a_spec_from_init_learns_and_its_export_carries_the_privacy_record(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(2000, 5))
    lines = (",".join([*map(str, row), "rgb"[row[:3].argmax()]]) for row in rows)
    pathlib.Path("rows.csv").write_text("\n".join(["a,b,c,d,e,colour", *lines]))
    flags = [f"--saved_model={FILES / 'mlp.pt2'}", "--data=rows.csv", "--public_data", "--clients=100"]
    assert cli.run(["init", *flags]) == 0
    bundle = task_builder.build("spec.textproto", task_builder.Options(targets=["tff"]))
    run = task_builder.simulate(bundle, "rows.csv", task_builder.SimulationOptions(split=100, seed=0))
    assert run.metrics["eval/sparse_categorical_accuracy_exact"][-1][1] > 0.7
    task_builder.export(bundle, max(run.path.rglob("*.ckp")), output := tmp_path / f"trained.{form}")
    assert [(each.name, each.simulated) for each in read_record(output)] == [("my_task", True)]
    if form == "pt2":
        report = task_builder.check("spec.textproto", model=output)
        assert report.privacy.verdict == report.privacy.CONDITIONAL
    else:
        assert compare.read_safetensors(output).keys() == read_program(FILES / "mlp.pt2").stored.keys()


def test_weights_alone_get_the_lines_that_make_a_pt2(tmp_path):
    (tmp_path / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b'{"')
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert "torch.export.save(torch.export.export(" in refusal(path)


def test_a_module_needs_example_inputs_and_nothing_else_takes_them():
    module = type("Module", (), {"__module__": "torch.nn.modules.module"})()
    with pytest.raises(InputError, match="needs example_inputs"):
        task_builder.build(builds.make_spec(), model=module)
    with pytest.raises(InputError, match="only for a PyTorch module"):
        task_builder.build(builds.make_spec(), model=FILES / "mlp.pt2", example_inputs=np.ones(5))


def test_the_manual_lists_every_op():
    page = (pathlib.Path(__file__).parents[3] / "docs/pytorch.md").read_text()
    assert not [name for name in OPS if not name.startswith("_") and f"`{name}`" not in page]
