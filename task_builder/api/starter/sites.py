"""What a starter spec says of a study across sites: who is protected, the sites' sizes and the private steps."""

import collections
import dataclasses
import re
import string
from collections.abc import Iterator, Mapping

from task_builder.api.plan_sites import ENOUGH_STEPS, first_clip_norm
from task_builder.api.starter.lines import OR_PUBLIC, DataLines
from task_builder.api.starter.table import DataRequest, columns_named, rows_of, stated_column, surveyed
from task_builder.privacy.plan import Unit
from task_builder.runtime.data.errors import spec_string
from task_builder.runtime.data.survey import Survey
from task_builder.spec.resolve.records import DEFAULT_MOST_ROWS, SIZE_FIELDS, site_name
from task_builder.support.diagnostics import Diagnostic, InputError, printable, quoted, warning

TEMPLATE = string.Template("""\
# Build it with `build_task --config FILE`. `build_task check --config FILE` shows the privacy cost at once.
$examples
population_name: $population_name
mode: TRAINING_ONLY
targets: ["nvflare"]
${label_name}
model {
$model
}
$data
policies {
  # In an average step the largest site draws this many $units, and each other site the same share of its own.
  dataset_policy { batch_size: $batch_size  max_training_batches_per_client: $steps }
  model_release_policy {
    num_max_training_rounds: $rounds
    dp_target_epsilon: $epsilon  # For each $unit. The noise is calibrated to this. Lower is more private.
  }
}

federated_learning {
  learning_process {
    type: FED_AVG
    # Tune this, clip_norm, the batch size and the steps with `build_task tune`.
    client_learning_rate: $client_rate
    runtime_config { report_goal: $goal }  # Sites in a round.
  }
}

differential_privacy {
$protected
  clip_norm: $clip
  metrics_share: 0.1  # This part of the budget pays for noise on the loss that each site reports.$cap
}
""")
_PERSON = re.compile(
    r"(patient|person|subject|participant)|(patient|person|subject|participant|member|customer|user|pat|pt)"
    r"_?(id|uuid|key|code|no|nr|num|number)|(.*_)?(mrn|ssn)"
)
_ASSUMED_SIZE = 1000
_ROUNDS = 10
_DRAWN_SHARE = 0.2  # At ε = 2, a larger batch would leave hardly less noise.


@dataclasses.dataclass(frozen=True)
class Study:
    sites: int
    epsilon: float
    person_column: str = ""


def with_people(request: DataRequest, study: Study) -> DataRequest:
    """Finds the person's column, and keeps any other that looks like a person's id out of the inputs."""
    request = dataclasses.replace(request, is_for_sites=True, person_column=study.person_column)
    if (table := surveyed(request, ())) is None:
        return request
    flags = [flag for flag in ("person_column", "label_column", "client_column") if getattr(request, flag)]
    stated = [stated_column(table, request, flag) for flag in flags]
    if request.person_column and stated[0] in stated[1:]:
        other = flags[stated.index(stated[0], 1)]
        raise InputError.of(f"--person_column and --{other} name the same column", "correct one of them")
    stated += columns_named(table, request.ignore_columns)
    ids = [table.columns[i].name for i in _named_like_people(table) if i not in stated]
    person = request.person_column or next((name for name in ids if _repeats(request, name)), "")
    return dataclasses.replace(
        request,
        person_column=person,
        is_person_guessed=person != request.person_column,
        ignore_columns=[*request.ignore_columns, *(name for name in ids if name != person)],
    )


def _named_like_people(table: Survey) -> list[int]:
    header = table.header
    return [
        i for i in range(len(table.columns)) if _PERSON.fullmatch(header.words[i]) and i not in header.lists
    ]


def _repeats(request: DataRequest, column: str) -> bool:
    ids = [name for _, name in rows_of(request.path, request.encoding, [column]) if name]
    return len(set(ids)) < len(ids)


@dataclasses.dataclass(frozen=True)
class SiteLines:
    study: Study
    data: DataRequest | None
    table: DataLines
    sizes: Mapping[str, int]  # Empty unless the table is public and names its sites.
    sites_per_person: int = 1

    @classmethod
    def of(cls, study: Study, data: DataRequest | None, table: DataLines) -> "SiteLines":
        if not (data and data.is_public and table.client_column is not None):
            return cls(study, data, table, {})
        members = _members(data, table.client_column)
        if len(members) != study.sites:
            help = "correct --sites, or name the sites' column with --client_column"
            message = f"--sites is {study.sites:,}, but the data has {len(members):,}"
            raise InputError.of(message, help, at=data.path)
        sizes: dict[str, int] = {}
        for client in sorted(members):
            if (name := site_name(client)) in sizes or name == "server":
                owner = "another site's" if name in sizes else "the server's"
                message = (
                    f"in NVFlare the site {quoted(client)} would be {quoted(name)}, which is {owner} name"
                )
                raise InputError.of(message, "rename it, with ASCII letters, digits, - and _", at=data.path)
            sizes[name] = len(members[client])
        sites_of = collections.Counter(person for people in members.values() for person in people)
        return cls(study, data, table, sizes, max(sites_of.values()))

    @property
    def unit(self) -> Unit:
        return Unit.PERSON if (self.data or self.study).person_column else Unit.RECORD

    @property
    def values(self) -> dict[str, object]:
        """For TEMPLATE."""
        largest = max(self.sizes.values(), default=_ASSUMED_SIZE)
        clip, rate = first_clip_norm(self.table.columns), 0.3
        if self.table.learning_rate:  # A number's gradients grow with its scale as its learning rate shrinks.
            clip, rate = clip * 0.04 / self.table.learning_rate, self.table.learning_rate
        elif self.table.columns and (share := self.table.outcome_share):
            # The loss of a logistic regression curves as share · (1 − share), so a rare outcome takes longer steps.
            rate = min(0.025 / (share * (1 - share)), 3)
        return {
            "unit": self.unit.value,
            "units": self.unit.plural,
            "batch_size": max(1, round(_DRAWN_SHARE * largest)),
            "steps": ENOUGH_STEPS // _ROUNDS,
            "rounds": _ROUNDS,
            "epsilon": f"{self.study.epsilon:.15g}",
            "client_rate": f"{rate:.2g}",
            "goal": self.study.sites,
            "protected": "\n".join(f"  {line}" for line in self._protected()),
            "clip": f"{clip:.2g}",
        }

    def _protected(self) -> Iterator[str]:
        yield f"unit: {self.unit.name}"
        if self.unit is Unit.PERSON:
            yield "# The most sites that hold one person's rows. The guarantee relies on it."
            yield f"sites_per_person: {self.sites_per_person}"
            yield f"max_examples_per_person: {DEFAULT_MOST_ROWS}  # The most rows of one person in a step."
        if self.sizes:
            yield f"# Each site's NVFlare name and its {self.unit.plural}, from your data. They are published."
            yield from (
                f"sites {{ name: {spec_string(name)}  size: {size} }}" for name, size in self.sizes.items()
            )
        else:
            yield "# Set this to a public figure. If the sites differ, list each in its place:"
            yield '# sites { name: "NAME"  size: NUMBER }'
            yield f"{SIZE_FIELDS[self.unit]}: {_ASSUMED_SIZE}"

    def to_state(self) -> Iterator[Diagnostic]:
        is_private = self.data and not self.data.is_public
        if self.data and self.data.is_person_guessed:
            name = spec_string(self.data.person_column)
            message = f"{name} looks like a person's id and has repeats, so each person is protected"
            yield warning(printable(message), "if it is not, name the right column with --person_column")
        if self.unit is Unit.RECORD:
            message = "each row is protected, so a person with several rows has a larger ε"
            yield warning(message, "if people have several, name their column with --person_column")
        elif not self.sizes:
            help = "if a person may have rows at several sites, raise sites_per_person in the spec"
            yield warning("ε is for a person whose rows are all at one site", help)
        elif self.sites_per_person > 1:
            message = f"an id is at {self.sites_per_person} sites, so sites_per_person is that, which takes more noise"
            yield warning(message, "if the sites only number different people alike, set it to 1")
        if not self.sizes:
            help = f"state a public {SIZE_FIELDS[self.unit]} in the spec, or list the sites, and run `build_task plan`"
            message = f"the spec takes each site to have {_ASSUMED_SIZE:,} {self.unit.plural}"
            yield warning(message, f"{help}; {OR_PUBLIC}" if is_private else help)


def _members(data: DataRequest, site_column: str) -> dict[str, set[object]]:
    """Each site's people, or its rows' numbers. Without a column, each file is a site."""
    names = [name for name in (site_column, data.person_column) if name]
    members: dict[str, set[object]] = {}
    for number, row in enumerate(rows_of(data.path, data.encoding, names or [data.label_column])):
        site = row[1] if site_column else row[0]
        if site and (row[-1] or not data.person_column):
            members.setdefault(site, set()).add(row[-1] if data.person_column else number)
    return members
