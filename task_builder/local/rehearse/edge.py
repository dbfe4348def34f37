"""The leaves of an `edge` job, and the devices that come to them over HTTP."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import pathlib
import random
import socket
from collections.abc import Callable, Iterator, Sequence

from task_builder.local.rehearse.app import HEAD_START_SECONDS, AppHost
from task_builder.local.rehearse.cluster import LOOPBACK, Environment, free_ports
from task_builder.local.rehearse.device_page import DevicePage, SimulatedDevice
from task_builder.local.rehearse.fleet import Fleet, Poll
from task_builder.local.rehearse.participants import Participants, Progress
from task_builder.local.rehearse.simulated_clients import Device
from task_builder.local.simulate.devices import as_arrays
from task_builder.runtime.data_settings import DataSettings
from task_builder.runtime.device.joining import EdgeDevice, Programs
from task_builder.runtime.device.limits import DeviceLimits, Record
from task_builder.runtime.device.manifest import DeviceError
from task_builder.runtime.schema import ExampleSchema
from task_builder.runtime.server.rules import Rules
from task_builder.support.diagnostics import Diagnostic, InputError, printable, quoted, warning
from task_builder.targets.nvflare.deployment.sign_in import SignIn
from task_builder.targets.nvflare.job import settings

LEAVES = 2
# They keep a task's separation and caps, and take a task at any ε.
_LIMITS = DeviceLimits(total_epsilon=math.inf, allow_no_guarantee=True)
_MOST_WARNINGS = 5
POLLS_A_SECOND = 100  # For each leaf. The devices share the machine with it.
_DEVICE_SECONDS, _INVITING_SECONDS, _EVALUATION_SECONDS, _LEAST_SAMPLED_SECONDS = 30, 2, 120, 10


@dataclasses.dataclass(frozen=True)
class _Edge(Participants):
    ports: Sequence[int]
    fleet: Fleet
    page: DevicePage | None
    app: AppHost | None

    def wait_until_present(self) -> None:
        if self.app:
            self.app.wait_until_opened()
        if self.page:
            self.page.wait_for_tabs()

    def attend(self, progress: Progress) -> None:
        # A device that found no leaf would back off, for up to a minute.
        if not self.fleet.has_started and (
            self.app.is_served if self.app else all(map(_is_listening, self.ports))
        ):
            self.fleet.start()
        if self.page and self.fleet.has_started:
            self.page.show(progress)
        self.fleet.raise_failure()

    def have_model(self, rounds_done: int) -> bool:
        gateways = self.app.gateways if self.app else ()
        found = [task.announcement for gateway in gateways for task in gateway.tasks]
        return all(each.model_round >= rounds_done for each in found if each.model)


@contextlib.contextmanager
def as_devices(
    devices: Sequence[Device],
    browsers: int,
    rules: Rules,
    schema: ExampleSchema,
    data: DataSettings,
    folder: pathlib.Path,
    notify: Callable[[str], None],
    warn: Callable[[Diagnostic], None],
    app: AppHost | None,
    keyholder_keys: str | None,
) -> Iterator[Participants]:
    """The first `browsers` devices are left for people's tabs, and this process plays the others."""
    sign_in, ports = (app.sign_in, app.ports) if app else (SignIn(rules.name), free_ports(LEAVES))
    (key := folder / "sign_in.pem").write_bytes(sign_in.public_key)
    players = [
        SimulatedDevice(
            device,
            f"http://{LOOPBACK}:{port}",
            sign_in.token(device.name),
            as_arrays(device.examples(), schema, data.raw_columns(schema)),
            keyholder_keys,
        )
        for device, port in zip(devices, itertools.cycle(ports))
    ]
    with contextlib.ExitStack() as stack:
        page = None
        if browsers:
            page = stack.enter_context(contextlib.closing(DevicePage(rules.name, players[:browsers], notify)))
        programs, troubled = Programs(), set[str]()

        def on_problem(device: Device, phase: str, reason: str) -> None:
            if device.name not in troubled and len(troubled) < _MOST_WARNINGS:
                troubled.add(device.name)
                warn(warning(f"for client {quoted(device.client)} in {phase}, {printable(reason)}"))

        polls = [_poll_of(simulated, rules.name, programs, on_problem) for simulated in players[browsers:]]
        fleet = Fleet([functools.partial(_after_browsers, app, poll) for poll in polls] if app else polls)
        stack.callback(fleet.stop)
        leaf = {
            settings.EDGE_DIR: "",  # Each job runs its own gateway.
            settings.EDGE_CERTIFICATE: "",
            settings.EDGE_HOST: LOOPBACK,
            settings.EDGE_KEY: str(key),
            settings.EDGE_AUDIENCE: rules.name,
            settings.EDGE_ISSUER: "",
            settings.EDGE_ORIGINS: page.origin if page else "",
            **_unless_set({settings.EDGE_POLL_RATE: POLLS_A_SECOND}),
        }
        leaves = {f"leaf-{n}": {**leaf, settings.EDGE_PORT: str(port)} for n, port in enumerate(ports, 1)}
        if app:
            for own, gateway in zip(leaves.values(), app.gateways, strict=True):
                own[settings.EDGE_DIR] = str(gateway.settings.folder)
        timeouts = _timeouts(rules, len(devices), HEAD_START_SECONDS if app else 0)
        yield _Edge(timeouts, leaves, ports, fleet, page, app)


def _after_browsers(app: AppHost, poll: Poll) -> float | None:
    """Those that wait come back over a second, as a gateway would turn a crowd away."""
    seconds = app.head_start_left()
    return seconds + random.random() if seconds else poll()


def _timeouts(rules: Rules, devices: int, head_start: int) -> Environment:
    seconds = _EVALUATION_SECONDS
    # Each round lasts this long: two turns for each device.
    if rules.training and rules.training.sampling_odds:
        seconds = head_start + _LEAST_SAMPLED_SECONDS + 2 * devices // (LEAVES * POLLS_A_SECOND)
    return _unless_set(
        {
            settings.DEVICE_TIMEOUT: _DEVICE_SECONDS,
            settings.INVITING_TIMEOUT: _INVITING_SECONDS,
            settings.ROUND_TIMEOUT: seconds,
        }
    )


def _unless_set(defaults: dict[str, int]) -> Environment:
    return {name: os.environ.get(name) or str(value) for name, value in defaults.items()}


def _poll_of(
    simulated: SimulatedDevice,
    population: str,
    programs: Programs,
    on_problem: Callable[[Device, str, str], None],
) -> Callable[[], float | None]:
    device = EdgeDevice(
        simulated.url,
        population,
        simulated.examples,
        token=simulated.token,
        phases=simulated.device.phases,
        programs=programs,
        keyholder_keys=simulated.keyholder_keys,
        record=Record(None, _LIMITS),
        on_problem=functools.partial(on_problem, simulated.device),
    )

    def poll() -> float | None:
        try:
            return device.poll()
        except DeviceError as failure:
            message = (
                f"the device of client {quoted(simulated.device.client)} stopped: {printable(str(failure))}"
            )
            raise InputError.of(message) from failure

    return poll


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
