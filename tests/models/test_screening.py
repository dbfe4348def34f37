import shutil
import zipfile

import h5py
import pytest
from tensorflow.core.protobuf import saved_model_pb2

from task_builder.models import op_rules
from task_builder.models.screening import refuse_unsafe_model
from task_builder.support.diagnostics import InputError
from tests.models.builders import layers, refusal, sequential

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    keras_model = sequential(layers.Dense(2), layers.Dropout(0.5), loss="mse")
    for name in ("model.keras", "model.h5", "saved"):
        keras_model.save(str(folder / name))
        refuse_unsafe_model(folder / name)
    return folder


@pytest.fixture
def files(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "models")


OUTWARD_OPS = """
    ReadFile WriteFile MatchingFiles PyFunc PyFuncStateless EagerPyFunc PrintV2 SaveV2 RestoreV2 ImmutableConst
    DebugIdentity DebugIdentityV2 TextLineDataset CacheDataset InitializeTableFromTextFileV2 DecodeProtoV2
    GenerateVocabRemapping LoadAndRemapMatrix CreateSummaryFileWriter RemoteCall Abort _Send NoSuchOp
"""


@pytest.mark.parametrize("op", OUTWARD_OPS.split())
def test_ops_that_reach_outside_pass_neither_rule(op):
    assert not op_rules.is_pure(op) and not op_rules.only_keeps_state(op)


@pytest.mark.parametrize(
    ("in_saver", "op", "calls_saver"),
    [(True, "WriteFile", False), (False, "SaveV2", False), (False, "SaveV2", True)],
)
def test_only_the_saver_may_save_and_it_may_do_nothing_else(files, in_saver, op, calls_saver):
    path = files / "saved" / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    functions = {
        "traced_save" in f.signature.name: f
        for f in saved.meta_graphs[0].graph_def.library.function
        if "restore" not in f.signature.name
    }
    node = functions[in_saver].node_def.add(name="added", op="PartitionedCall" if calls_saver else op)
    if calls_saver:
        node.attr["f"].func.name = functions[True].signature.name
    path.write_bytes(saved.SerializeToString())
    with pytest.raises(InputError, match="ShardedFilename" if calls_saver else op):
        refuse_unsafe_model(files / "saved")


def test_a_link_out_of_the_folder_is_refused(files):
    (files / "saved" / "assets" / "link").symlink_to(files / "model.h5")
    with pytest.raises(InputError, match="leads out of the model"):
        refuse_unsafe_model(files / "saved")


def _external_link(file, other):
    file["added"] = h5py.ExternalLink(other, "/")


def _external_storage(file, other):
    file.create_dataset("added", (4,), "u1", external=[(other, 0, 4)])


def _virtual(file, other):
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource(other, "data", (4,))
    file.create_virtual_dataset("added", layout)


def _unwritten(file, _):
    file.create_dataset("added", (2**28,), "u1", chunks=True)


@pytest.mark.parametrize("add", [_external_link, _external_storage, _virtual, _unwritten])
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_hdf5_that_reads_other_files_or_swells_is_refused(files, name, add):
    with h5py.File(files / "model.h5", "r+") as file:
        add(file, str(files / "saved" / "saved_model.pb"))
    replace_weights(files / "model.keras", (files / "model.h5").read_bytes())
    expected = "would unpack to" if add is _unwritten else "could read another file"
    assert expected in refusal(files / name).message
    with pytest.raises(InputError, match=expected):
        refuse_unsafe_model(files / name)


def test_a_zip_bomb_is_refused(files):
    replace_weights(files / "model.keras", bytes(65 * 2**20))
    with pytest.raises(InputError, match="would unpack to"):
        refuse_unsafe_model(files / "model.keras")


def replace_weights(path, content):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, member in (members | {"model.weights.h5": content}).items():
            archive.writestr(name, member)
