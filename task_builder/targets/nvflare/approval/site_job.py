"""A bundle's job as a site gets it. Every fact here is read from the bytes that are hashed."""

import dataclasses
import json
import math
import pathlib
from collections.abc import Mapping

from task_builder.bundle.reading import Bundle
from task_builder.runtime.data_settings import DataSettings
from task_builder.runtime.round.graphs import TRAINING, Role, Round, load_round
from task_builder.runtime.server.rules import Rules
from task_builder.support.diagnostics import InputError
from task_builder.targets.nvflare.admin.job_folder import choose_job
from task_builder.targets.nvflare.approval import gate
from task_builder.targets.nvflare.job.settings import ASSETS
from task_builder.targets.nvflare.job_code import write_site_code

_TOLERANCE = 1.001  # Two processors account a little differently.


@dataclasses.dataclass(frozen=True)
class Upload:
    """What a site sends in one phase."""

    phase: str
    times: int  # At most.
    update: int  # Numbers, each time.
    statistics: int


@dataclasses.dataclass(frozen=True)
class SiteJob:
    job_hash: str
    rules: Rules
    rounds: Mapping[str, Round]  # By phase.
    data: DataSettings
    other_code: tuple[
        str, ...
    ]  # The files of code or configuration that this release would not have written.

    @property
    def uploads(self) -> tuple[Upload, ...]:
        return tuple(map(self._upload, self.rounds))

    def _upload(self, phase: str) -> Upload:
        ports = self.rounds[phase].client.outputs
        sizes = [(port.role, math.prod(size or 1 for size in port.shape)) for port in ports]
        update = sum(size for role, size in sizes if role is Role.UPDATE)
        return Upload(phase, self._times(phase), update, sum(size for _, size in sizes) - update)

    def _times(self, phase: str) -> int:
        rules, training = self.rules, self.rules.training
        if rules.records:
            return rules.records.rounds if phase == TRAINING else rules.records.evaluations
        if not training:
            return 1
        if phase == TRAINING:
            return training.max_participations
        return sum(map(rules.evaluates_after, range(1, training.rounds + 1)))

    def why_understated(self) -> str:
        """The ledger believes the stated ε, so it is held to the stated noise and to the steps that will run."""
        if not ((records := self.rules.records) and (cost := records.cost)):
            return ""
        if (epsilon := cost.epsilon(records.delta)) > records.epsilon * _TOLERANCE:
            return f"the job states ε = {records.epsilon:.6g}, and its own noise and steps give {epsilon:.6g}"
        if cost.sampled and TRAINING in self.rounds and (steps := self.rounds[TRAINING].steps):
            chance, taken = steps.odds[0] / steps.odds[1], steps.count * records.rounds
            if taken > sum(each.times for each in cost.sampled if each.probability * _TOLERANCE >= chance):
                return f"the job takes {taken:,} steps that each draw {chance:.3g} of the data, and its ε counts less"
        return ""


def read_job(bundle: Bundle, scratch: pathlib.Path) -> SiteJob:
    """From a private copy, which nobody can change between the hash and the reading."""
    try:
        copy = choose_job(bundle, "nvflare").copy_into(scratch, upload_id="")
        gate.require_plain_launch(json.loads((copy / "meta.json").read_bytes()))
        files, assets = _files(copy / "app"), copy / "app" / ASSETS
        rules = Rules.load(assets)
        rounds = {phase: load_round(assets / phase) for phase in rules.phases}
        job_hash, data = gate.app_hash(files.items()), DataSettings.load(assets)
    except gate.Refusal as refusal:
        raise InputError.of(str(refusal), "build it again", at=bundle.path) from None
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as failure:
        message = f"the job's files cannot be read ({failure!r:.200})"
        raise InputError.of(message, "use the release that built it", at=bundle.path) from None
    write_site_code(scratch / "own", rules)
    own = _files(scratch / "own" / "app")
    code = {name: content for name, content in files.items() if not name.startswith(f"{ASSETS}/")}
    other = tuple(sorted(name for name in code.keys() | own.keys() if code.get(name) != own.get(name)))
    return SiteJob(job_hash, rules, rounds, data, other)


def _files(folder: pathlib.Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
