"""A real keyholder, with keys of the rehearsal's own in place of those that the task names."""

import contextlib
import dataclasses
import math
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

from task_builder.keyholder import ledger, server
from task_builder.local.rehearse.cluster import LOOPBACK, Environment
from task_builder.runtime.device.terms import TaskTerms
from task_builder.runtime.files import scratch, write_private
from task_builder.runtime.secure.keys import sealing_key
from task_builder.support.certificates import public_part, self_signed
from task_builder.targets.nvflare.job import settings


@dataclasses.dataclass(frozen=True)
class Staged:
    """A job as it is submitted, and what its parties need for secure aggregation, if it has that."""

    job: pathlib.Path
    root: Environment = dataclasses.field(default_factory=dict)
    keyholder_keys: str | None = None


@contextlib.contextmanager
def with_keyholder(job: pathlib.Path, home: pathlib.Path) -> Iterator[Staged]:
    """The keyholder's folder, `home`, lasts as long as the root's ledger, so that the run can be resumed."""
    terms = TaskTerms.from_json(path.read_bytes()) if (path := job / ledger.TERMS_IN_A_JOB).exists() else None
    if not (terms and terms.secure_aggregation):
        yield Staged(job)
        return
    if not home.exists():
        ledger.create(home, math.inf, terms.delta)
    keyholder, public = ledger.Keyholder(home), (home / ledger.PUBLIC).read_bytes()
    key = sealing_key(public)
    assert key
    own = dataclasses.replace(terms.secure_aggregation, keyholder_key=key.public_bytes_raw().hex())
    keyholder.approve(data := dataclasses.replace(terms, secure_aggregation=own).to_json().encode())
    with scratch(pathlib.Path(tempfile.gettempdir()), "task_builder-keyholder-") as folder:
        write_private(shutil.copytree(job, folder / job.name) / ledger.TERMS_IN_A_JOB, data)
        write_private(identity := folder / "root.pem", self_signed("root.invalid", 30))
        write_private(operator := folder / ledger.OPERATOR, public_part(identity.read_bytes()))
        with server.serving(keyholder, operator, LOOPBACK, 0, lambda news: None) as port:
            root = {
                settings.KEYHOLDER_URL: f"https://{LOOPBACK}:{port}",
                settings.KEYHOLDER_CERTIFICATE: str(home / ledger.PUBLIC),
                settings.ROOT_CERTIFICATE: str(identity),
            }
            yield Staged(folder / job.name, root, public.decode())
