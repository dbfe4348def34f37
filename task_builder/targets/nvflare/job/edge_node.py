"""A client's end of an edge job: a leaf with its gateway or, if NVFlare gives it children, a relay."""

import contextlib
import errno
import os
import re
import socket
import time

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal
from nvflare.edge.executors.hug import HierarchicalUpdateGatherer
from nvflare.edge.updater import Updater

from ....runtime.edge.gateway import GatewaySettings, listening_socket, open_gateway
from ....runtime.edge.messages import Notice, Report
from ....runtime.edge.nodes import Leaf, Relay
from ....runtime.edge.tokens import Verifier
from ....runtime.server.errors import JobError
from ....runtime.server.rules import Rules
from . import settings
from .settings import PAYLOAD
from .workspace import assets_of, drop_message_statistics

_REPORT_SECONDS = 60
_GIVE_UP_SECONDS = 120  # Without a word from the parent; and of waiting for an earlier job to free the port.
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")


class _NodeUpdater(Updater):
    def __init__(self) -> None:
        super().__init__()
        self.node = Relay()
        self.last_heard = time.monotonic()

    def prepare_update_for_parent(self, fl_ctx: FLContext) -> Shareable:
        return Shareable({PAYLOAD: vars(self.node.take_report())})

    def process_parent_update_reply(self, reply: Shareable, fl_ctx: FLContext) -> None:
        self.last_heard = time.monotonic()
        self.node.hear(Notice(**reply[PAYLOAD]))

    def process_child_update(self, update: Shareable, fl_ctx: FLContext) -> tuple[bool, Shareable]:
        return True, Shareable({PAYLOAD: vars(self.node.exchange(Report(**update[PAYLOAD])))})


class NodeExecutor(HierarchicalUpdateGatherer):
    def __init__(self) -> None:
        super().__init__(learner_id="", updater_id="", update_timeout=_REPORT_SECONDS)
        self._own_updater = _NodeUpdater()
        self.register_event_handler(EventType.END_RUN, lambda event, fl_ctx: drop_message_statistics())

    def get_updater(self, fl_ctx: FLContext) -> Updater:
        return self._own_updater

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        updater, name = self._own_updater, fl_ctx.get_identity_name()
        with contextlib.ExitStack() as stack:
            if not fl_ctx.get_prop(FLContextKey.CLIENT_HIERARCHY).nodes[name].children:
                assets = assets_of(fl_ctx)
                try:
                    gateway = gateway_settings(Rules.load(assets).name, fl_ctx.get_job_id())
                    updater.node = leaf = Leaf(name, assets)
                    stack.enter_context(open_gateway(leaf, gateway, _bound(gateway, abort_signal)))
                except JobError as failure:
                    self.log_error(fl_ctx, str(failure))
                    return make_reply(ReturnCode.EXECUTION_EXCEPTION)
                self.log_info(fl_ctx, f"serving devices on {gateway.host}, port {gateway.port}")
            # NVFlare ends a node's task at its first report that fails. What that held counts as zeros.
            updater.last_heard = time.monotonic()
            while True:
                super().execute(task_name, shareable, fl_ctx, abort_signal)
                is_silent = time.monotonic() > updater.last_heard + _GIVE_UP_SECONDS
                if abort_signal.triggered or updater.node.notice.is_done or is_silent:
                    return make_reply(ReturnCode.OK)
                time.sleep(1)


def gateway_settings(population: str, job_id: str) -> GatewaySettings:
    origins = tuple(
        filter(None, map(str.strip, os.environ.get(settings.EDGE_ORIGINS, "").lower().split(",")))
    )
    if odd := [origin for origin in origins if not _ORIGIN.fullmatch(origin)]:
        raise JobError(
            f"{settings.EDGE_ORIGINS} lists {odd[0]!r}; write each as https://app.example.com, with no path"
        )
    if not (named := os.environ.get(settings.EDGE_KEY, "").strip()):
        # Listening on loopback proves nothing: that is where a proxy on the same machine forwards to.
        raise JobError(
            f"the leaf has no key, so anyone could pose as any device; set {settings.EDGE_KEY} to your sign-in "
            f"service's public key, or to {settings.NO_KEY} for a trial with nothing in front of the leaf"
        )
    verifier = None
    if named.lower() != settings.NO_KEY and (key := settings.path_setting(settings.EDGE_KEY)):
        audience = os.environ.get(settings.EDGE_AUDIENCE) or population
        verifier = Verifier(key, audience, os.environ.get(settings.EDGE_ISSUER) or None)
    return GatewaySettings(
        job_name=population,
        job_id=job_id,
        host=os.environ.get(settings.EDGE_HOST) or GatewaySettings.host,
        port=settings.whole_number(settings.EDGE_PORT, GatewaySettings.port, "a port", 65535),
        verifier=verifier,
        origins=origins,
        polls_a_second=settings.whole_number(
            settings.EDGE_POLL_RATE, GatewaySettings.polls_a_second, "polls a second"
        ),
    )


def _bound(gateway: GatewaySettings, abort_signal: Signal) -> socket.socket:
    """After a crash of the server, the job before this one holds the port until NVFlare has ended it."""
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while True:
        try:
            return listening_socket(gateway)
        except JobError as refusal:
            raise JobError(
                f"{refusal}; set {settings.EDGE_KEY} to your sign-in service's public key"
            ) from None
        except OSError as failure:
            if failure.errno != errno.EADDRINUSE or abort_signal.triggered or time.monotonic() > deadline:
                raise JobError(
                    f"cannot listen on {gateway.host}, port {gateway.port}: {failure.strerror}; "
                    f"correct {settings.EDGE_HOST} or {settings.EDGE_PORT}"
                ) from None
        time.sleep(1)
