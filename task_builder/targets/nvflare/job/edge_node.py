"""A client's end of an edge job: a leaf or, if NVFlare gives it children, a relay."""

import contextlib
import errno
import pathlib
import socket
import tempfile
import time
from collections.abc import Iterator

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal
from nvflare.edge.executors.hug import HierarchicalUpdateGatherer
from nvflare.edge.updater import Updater

from ....runtime.edge.gateway import GatewaySettings, open_gateway
from ....runtime.edge.leaf_server import open_leaf
from ....runtime.edge.messages import Notice, Report
from ....runtime.edge.nodes import Leaf, Relay
from ....runtime.server.errors import JobError
from .gateway_settings import bound, gateway_settings
from .settings import PAYLOAD
from .workspace import assets_of, certificate_ends, drop_message_statistics, kit_of, settings_of

_REPORT_SECONDS = 60
_PORT_SECONDS = 120  # Of waiting for an earlier job to free the port.


class _NodeUpdater(Updater):
    def __init__(self) -> None:
        super().__init__()
        self.node = Relay()

    def prepare_update_for_parent(self, fl_ctx: FLContext) -> Shareable:
        return Shareable({PAYLOAD: vars(self.node.take_report())})

    def process_parent_update_reply(self, reply: Shareable, fl_ctx: FLContext) -> None:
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
                try:
                    folder = stack.enter_context(_gateway_dir(fl_ctx, abort_signal))
                    updater.node = leaf = Leaf(
                        name, assets_of(fl_ctx), folder, certificate_ends(kit_of(fl_ctx))
                    )
                    stack.enter_context(open_leaf(leaf))
                except (JobError, OSError) as failure:
                    self.log_error(fl_ctx, str(failure))
                    return make_reply(ReturnCode.EXECUTION_EXCEPTION)
                self.log_info(fl_ctx, f"serving devices through the gateway of {folder}")
            # NVFlare ends a node's task at its first report that fails, and never assigns it again. What that
            # report held counts as zeros. A server that no longer runs the job has it aborted here.
            while True:
                super().execute(task_name, shareable, fl_ctx, abort_signal)
                if abort_signal.triggered or updater.node.notice.is_done:
                    return make_reply(ReturnCode.OK)
                time.sleep(1)


@contextlib.contextmanager
def _gateway_dir(fl_ctx: FLContext, abort_signal: Signal) -> Iterator[pathlib.Path]:
    """On a machine with no gateway, as in a rehearsal or NVFlare's simulator, the job runs one while it lasts."""
    if (own := settings_of(fl_ctx)).edge_dir:
        yield own.edge_dir
        return
    with tempfile.TemporaryDirectory(prefix="gateway-", dir=kit_of(fl_ctx)) as folder:
        gateway = gateway_settings(own, pathlib.Path(folder))
        with open_gateway(gateway, _bound_in_time(gateway, abort_signal)):
            yield gateway.folder


def _bound_in_time(gateway: GatewaySettings, abort_signal: Signal) -> socket.socket:
    """After a crash of the server, the job before this one holds the port until NVFlare has ended it."""
    deadline = time.monotonic() + _PORT_SECONDS
    while True:
        try:
            return bound(gateway)
        except JobError as failure:
            is_taken = getattr(failure.__cause__, "errno", None) == errno.EADDRINUSE
            if not is_taken or abort_signal.triggered or time.monotonic() > deadline:
                raise
        time.sleep(1)
