"""What `deploy` writes, and what it keeps. test_manual.py runs a deployment by the docs' commands."""

import json
import os
import pathlib
import stat
import subprocess
import sys

import jwt
import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import ec

import task_builder
from task_builder import DeployOptions, InputError, cli
from task_builder.local.rehearse.cluster import free_ports
from task_builder.runtime.edge.tokens import Verifier
from task_builder.runtime.edge.unmasking import KeyholderAway, KeyholderClient
from task_builder.runtime.server.errors import JobError
from task_builder.support import certificates
from task_builder.targets.nvflare.deployment import contents
from task_builder.targets.nvflare.deployment.sign_in import SignIn
from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.gateway_settings import gateway_settings
from task_builder.targets.nvflare.job.settings import Settings
from tests.namespace import run_isolated

pytestmark = pytest.mark.slow
SEVERAL = {"root": "root.example.com", "leaves": ["192.0.2.1", "192.0.2.2"], "host": "tasks.example.com"}


def deploy(folder, **options):
    return task_builder.deploy(folder, DeployOptions(**options))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("options", [{}, SEVERAL, {"root": "192.0.2.9", "sites": ["north", "St_Mary"]}])
def test_nginx_and_systemd_accept_it_and_only_its_owner_reads_it(options, tmp_path):
    folder = deploy(tmp_path / "made", **options).folder
    assert not [path for path in (folder, *folder.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077]
    units = list(folder.glob("*/systemd/*.service"))
    verified = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert len(units) >= 4 and not verified.returncode and "task_builder" not in verified.stderr
    for script in (*folder.glob("*/run"), *folder.glob("*/install")):
        assert os.access(script, os.X_OK) and not subprocess.run(["sh", "-n", script]).returncode
    for unit in units:  # No job can change what root runs at the next install.
        paths = dict(line.split("=", 1) for line in unit.read_text().splitlines() if "Paths=" in line)
        names = {key: set(map(os.path.basename, value.split())) for key, value in paths.items()}
        is_shielded = names.get("ReadOnlyPaths") == {"install", "systemd"} and "nginx" in unit.name
        assert is_shielded or names["ReadWritePaths"] <= {"kit", "admin", "state"}
    services = [yaml.safe_load(path.read_text())["services"] for path in folder.glob("*/compose.yaml")]
    assert [each["restart"] for file in services for each in file.values()] == ["unless-stopped"] * len(units)
    if "sites" not in options:
        command = ["nginx", "-t", "-p", folder / "balancer", "-c", "nginx.conf", "-e", "stderr"]
        assert not run_isolated(command, tmp_path / "log", 60), (tmp_path / "log").read_text()
    authority = (
        json.loads((folder / "authority/kits.json").read_text())["root_pri_key"].splitlines()[1].encode()
    )
    assert [name for name, data in snapshot(folder).items() if authority in data] == ["authority/kits.json"]


def test_the_root_asks_for_the_cryptography_that_secure_aggregation_needs(tmp_path):
    listed = (deploy(tmp_path).folder / "root/requirements.txt").read_text().splitlines()
    (wanted,) = (line for line in listed if line.startswith("cryptography"))
    assert f'"{wanted}"' in (pathlib.Path(__file__).parents[3] / "pyproject.toml").read_text()


def test_a_server_needs_no_compiler(tmp_path):
    code = deploy(tmp_path).folder / "leaf-1/code"
    script = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "tensorflow_federated", "scipy", "tenacity"]))
from task_builder.targets.nvflare.deployment import services
assert all(m.__file__.startswith(sys.argv[1]) for n, m in sys.modules.items() if n.startswith("task_builder"))
"""
    subprocess.run([sys.executable, "-Bc", script, code], cwd=code, check=True)
    assert not {"compiler", "models", "spec", "proto"} & {
        path.name for path in (code / "task_builder").iterdir()
    }


def test_a_second_run_adds_a_leaf_and_keeps_keys_state_and_edits(tmp_path):
    deploy(tmp_path, **SEVERAL, origins=["https://a.example.com"])
    assert deploy(tmp_path).changed == ()
    (tmp_path / "root/state").mkdir()
    (tmp_path / "root/state/ledger").write_text("kept")
    for name in ("balancer/nginx.conf", f"root/kit/{settings.FILE}"):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "# Edited.\n")
    before = snapshot(tmp_path)
    again = deploy(tmp_path, leaves=["192.0.2.2", "192.0.2.3"])
    changed = {name for name, data in before.items() if (tmp_path / name).read_bytes() != data}
    assert changed == {"deployment.json", "authority/kits.json"} and all(
        "leaf-3/" in n for n in again.changed
    )
    (warning,) = again.warnings
    assert "nginx.conf was edited" in warning.message
    assert "192.0.2.3:8340" in (tmp_path / "balancer/nginx.conf.new").read_text()
    assert Settings.load(tmp_path / "leaf-3/kit").edge_origins == ("https://a.example.com",)
    assert (tmp_path / "leaf-3/kit/startup/rootCA.pem").read_bytes() == before["root/kit/startup/rootCA.pem"]


def test_certificates_are_renewed_near_their_end_or_when_asked_under_the_same_authority(
    tmp_path, monkeypatch
):
    deploy(tmp_path)
    asked = deploy(tmp_path, renew=True).changed
    monkeypatch.setattr(contents, "RENEWAL_DAYS", 400)
    assert deploy(tmp_path).changed == asked
    assert {"root/kit/startup/server.crt", "leaf-2/kit/startup/client.key", "balancer/certificate.pem"} < set(
        asked
    )
    assert all(name.endswith((".crt", ".key", "certificate.pem")) for name in asked)


def test_no_key_is_replaced_when_the_authority_is_away_or_damaged(tmp_path):
    folder = deploy(tmp_path / "made").folder
    (folder / "authority").rename(tmp_path / "safe")
    before = snapshot(folder)
    with pytest.raises(InputError, match="private keys are missing"):
        deploy(folder, leaves=3)
    assert snapshot(folder) == before and not (folder / "authority").exists()
    (tmp_path / "safe").rename(folder / "authority")
    assert deploy(folder).changed == ()
    (folder / "authority/kits.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        deploy(folder)


def test_trial_tokens_hold_until_a_sign_in_service_takes_over(tmp_path):
    def device_of(token):
        gateway = gateway_settings(Settings.load(tmp_path / "made/leaf-2/kit"), tmp_path)
        identity = gateway.verifier.identity(token)
        assert identity.is_for(gateway.audience)
        return identity.device

    tokens = deploy(tmp_path / "made", tokens=3).tokens.read_text().split()
    deploy(tmp_path / "made", renew=True)
    assert list(map(device_of, tokens)) == ["trial-1", "trial-2", "trial-3"]
    (tmp_path / "key.pem").write_bytes((own := SignIn('a "quoted" \\ app')).public_key)
    assert deploy(tmp_path / "made", key=tmp_path / "key.pem", audience='a "quoted" \\ app').tokens is None
    assert device_of(own.token("a")) == "a"
    with pytest.raises(Exception, match="verification failed"):
        Verifier(tmp_path / "made/leaf-1/kit/local/sign_in_keys").identity(tokens[0])
    with pytest.raises(InputError, match="only the tokens of your sign-in service"):
        deploy(tmp_path / "made", tokens=1)


def test_the_keyholders_service_answers_this_root_and_holds_nothing_of_the_operators(tmp_path):
    keyholder, port = task_builder.Keyholder.init(tmp_path / "keys"), free_ports(1)[0]
    given = {"keyholder": "localhost", "keyholder_key": keyholder.public_keys, "keyholder_port": port}
    folder = deploy(tmp_path / "made", **given).folder
    assert not deploy(folder).changed
    handed = snapshot(folder / "keyholder")
    assert not [name for name, data in handed.items() if b"PRIVATE KEY" in data or name.endswith(".py")]
    (unit,) = folder.glob("keyholder/systemd/*")
    assert not subprocess.run(["systemd-analyze", "verify", unit]).returncode
    assert not subprocess.run(["sh", "-n", folder / "keyholder/install"]).returncode
    assert yaml.safe_load(handed["compose.yaml"])["services"]["serve"]["volumes"][-1].startswith("./state:")
    (tmp_path / "keys").rename(folder / "keyholder/state")
    own = Settings.load(folder / "root/kit")
    root = KeyholderClient(own.keyholder_url, own.keyholder_certificate, own.root_certificate)
    environment = os.environ | {"BUILD_TASK": os.path.join(os.path.dirname(sys.executable), "build_task")}
    command = [folder / "keyholder/run", "serve"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as service:
        try:
            assert f"port {port}" in service.stderr.readline()
            with pytest.raises(KeyholderAway, match="to approve the terms"):
                root.ask("signature", {"digest": "0" * 64}, 64)
        finally:
            service.kill()


def test_no_secret_of_a_key_set_reaches_a_leaf(tmp_path):
    key, path = ec.generate_private_key(ec.SECP256R1()), tmp_path / "keys.json"
    private, public = (jwt.algorithms.ECAlgorithm.to_jwk(each, True) for each in (key, key.public_key()))
    path.write_text(json.dumps({"keys": [public, private]}))
    with pytest.raises(InputError, match="holds a private key"):
        deploy(tmp_path / "made", key=path)
    path.write_text(json.dumps({"keys": [public, {"kty": "oct", "k": "c2VjcmV0"}]}))
    copied = deploy(tmp_path / "made", key=path).folder / "leaf-1/kit/local/sign_in_keys"
    assert json.loads(copied.read_text()) == {"keys": [public]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--root=https://root.example.com", "no https://"),
        ("--root=r.example.com", "either --leaves or --sites"),
        ("--root=r.example.com --leaves=2", "each leaf's host"),
        ("--root=r.example.com --leaves=a;b", "cannot be"),
        ("--root=r.example.com --leaves=a", "give --host"),
        ("--leaves=a.example.com", "give --root"),
        ("--leaves=0", "from 1 to 999"),
        ("--leaves=2 --sites=north", "either --leaves or --sites"),
        ("--sites=../north", "cannot be called"),
        ("--root=north --sites=north,south", "both the root and"),
        ("--root=leaf-1 --leaves=a --host=h", "both the root and"),
        ("--sites=Admin", "cannot be called"),
        ("--sites=north --tokens=3", "would be ignored"),
        ("--port=8341", "used twice"),
        ("--root_port=65000", "out of range"),
        ("--origins=app.example.com", "with no path"),
        ("--key=http://keys.example.com --audience=a", "https address"),
        ("--key=https://keys.example.com", "give --audience"),
        ("--key=missing.pem", "cannot read --key"),
        ("--key=both.pem", "holds a private key"),
        ("--key=notes.txt", "public RSA, EC or Ed25519"),
        ("--certificate=notes.txt", "not a certificate"),
        ("--certificate=both.pem", "is not for localhost"),
        ("--root=r.example.com --leaves=10.0.0.256 --host=h", "Octet 256"),
        ("--root=r.example.com --leaves=r.example.com --host=h --leaf_port=8002", "used twice"),
        ("--keyholder=k.example.com", "needs both"),
        ("--keyholder=k.example.com --keyholder_key=both.pem", "lacks a keyholder's"),
        ("--tokens=-1", "must be from"),
        ("--output=.", "neither empty nor a deployment"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(flags, words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "both.pem").write_bytes(certificates.self_signed("tasks.example.com", 90))
    (tmp_path / "notes.txt").write_text("notes")
    assert cli.run(["deploy", "--output=made", *flags.split()]) == 2
    assert words in capfd.readouterr().err and len(list(tmp_path.iterdir())) == 2


def test_the_file_comes_before_the_environment_and_its_paths_are_relative_to_it(tmp_path, monkeypatch):
    (tmp_path / "kit/local").mkdir(parents=True)
    text = 'server_dir = "../../state"\r\nsite_trusts_server = true\r\nedge_issuer = ""\r\n'
    (tmp_path / "kit" / settings.FILE).write_text(text, "utf-8-sig")
    for name in (settings.SERVER_DIR, settings.EDGE_ISSUER, settings.SITE_DIR):
        monkeypatch.setenv(name, "/other")
    found = Settings.load(tmp_path / "kit")
    assert (found.server_dir, found.site_trusts_server, found.edge_issuer) == (tmp_path / "state", True, None)
    assert str(found.site_dir) == "/other"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("edge_prot = 1", "did you mean edge_port"),
        ('TASK_BUILDER_SITE_BUDGET = "3 1e-4"', "did you mean site_budget"),
        ("edge_port = true", "give a port"),
        ("site_budget = 3", "in quotes"),
        ('site_trusts_server = "yes"', "true or false"),
        ("site_data = /data", "not TOML"),
    ],
)
def test_a_bad_settings_file_is_named(text, words, tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / settings.FILE).write_text(text)
    with pytest.raises(JobError, match=words):
        Settings.load(tmp_path)
