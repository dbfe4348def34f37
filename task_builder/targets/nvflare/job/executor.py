"""The site's end of the job."""

import concurrent.futures
import functools
import os
import pathlib
import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal
from nvflare.app_common.decomposers import numpy_decomposers
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from ....runtime.data_settings import DataSettings
from ....runtime.round.graphs import EVALUATION, TRAINING
from ....runtime.round.kernels import prefer_onednn
from ....runtime.server.errors import JobError
from ....runtime.server.replies import Readiness
from ....runtime.server.rules import RecordRules, Rules
from ....runtime.site.ledger import BUDGET_SETTING, Budget, SiteLedger
from . import messages, settings
from .script_site import ScriptSite
from .settings import POLL, TRAIN, Settings
from .workspace import assets_of

# NVFlare streams a site's error log to the server, and a traceback or a data error may quote records.
# So those go to this file, in the site's workspace but outside the job's folder. A server's admin can read the
# workspace with NVFlare's shell commands, so where the server is not trusted the file is beside the site's ledger.
PRIVATE_LOG = "task_builder_errors.txt"
# In the workspace, with a folder for the site: the ledger of a simulated site, or one that an earlier release kept.
LEDGERS = "task_builder_ledgers"

T = TypeVar("T")


class _Worker:
    """Runs the site's code on one thread of its own, so that code that hangs cannot keep the job from ending."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue = queue.SimpleQueue()
        self._last: concurrent.futures.Future | None = None

    def call(self, function: Callable[[], T], timeout: float, abort_signal: Signal) -> T:
        if self._last is None:
            threading.Thread(target=self._serve, daemon=True).start()
        elif not self._last.done():
            raise JobError("this site is still busy with a task that ran out of time")
        future = self._last = concurrent.futures.Future()
        self._calls.put((function, future))
        deadline = time.monotonic() + timeout
        while not concurrent.futures.wait([future], timeout=0.1).done:
            if abort_signal.triggered or time.monotonic() > deadline:
                raise JobError("the server stopped waiting before this site had finished")
        return future.result()

    def _serve(self) -> None:
        while True:
            function, future = self._calls.get()
            try:
                future.set_result(function())
            except BaseException as failure:  # A script may call sys.exit.
                future.set_exception(failure)


class SiteExecutor(Executor):
    def __init__(self) -> None:
        super().__init__()
        numpy_decomposers.register()
        self._worker = _Worker()
        self._site: Any = None

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        workspace, name = fl_ctx.get_workspace(), fl_ctx.get_identity_name()
        assets = assets_of(fl_ctx)
        task = FLModelUtils.from_shareable(shareable)
        home, rules = pathlib.Path(workspace.get_root_dir()), Rules.load(assets)
        log = home / PRIVATE_LOG
        heading = f"job {fl_ctx.get_job_id()}, task {task_name}"

        def warn(message: str) -> None:
            # One row can cause a warning, so even that there is one stays at the site.
            _note_privately(log, heading, f"warning: {message}\n")

        # The simulator's own process sets this. A job's id or name would not do, since the server chooses those.
        simulated = bool(fl_ctx.get_prop(FLContextKey.SIMULATE_MODE))

        def run(function: Callable[[], T]) -> T:
            return self._worker.call(function, task.meta[messages.TIMEOUT], abort_signal)

        def explained(failure: BaseException) -> str:
            if isinstance(failure, JobError):
                return str(failure)
            _note_privately(log, heading, _details(failure))
            return f"{type(failure).__name__}; the details may quote data, so they are only in {log}"

        def tell(action: str, failure: BaseException) -> None:
            self.log_error(fl_ctx, f"{name} cannot {action}: {explained(failure)}", fire_event=False)

        try:
            ledger, own = None, Settings.load(home)
            if rules.records:
                ledger = site_ledger(own, home, name, rules.records, simulated=simulated)
                if own.site_dir:
                    log = ledger.folder / PRIVATE_LOG
                ledger.take_over(home / LEDGERS / name)
            else:
                require_consent(own, simulated=simulated)
            site = self._site = self._site or run(lambda: _open_site(own, name, assets, rules, ledger, warn))

            def data(phase: str) -> pathlib.Path | None:
                return settings.filled_path(own.site_data, site=name, task=rules.name, phase=phase)

            if task_name == POLL:
                able = []
                for phase in rules.phases:
                    try:
                        run(functools.partial(site.check, phase, data(phase)))
                        able.append(phase)
                    except Exception as failure:
                        tell(f"take part in {phase}", failure)
                return messages.readiness_message(Readiness(able, not isinstance(site, ScriptSite)))
            phase = TRAINING if task_name == TRAIN else EVALUATION
            perform = site.train if task_name == TRAIN else site.evaluate
            try:
                return FLModelUtils.to_shareable(run(lambda: perform(task, data(phase))))
            except (Exception, SystemExit) as failure:
                # No one record makes a site fail, and zeros without noise would show it too.
                if rules.records:
                    raise
                # The site's data may be the cause, so the server must not be able to act on it.
                warn(f"this site sends zeros: {(reason := explained(failure))}")
                if simulated:
                    self.log_warning(
                        fl_ctx, f"{name} cannot {task_name}, and sends zeros: {reason}", fire_event=False
                    )
                return FLModelUtils.to_shareable(site.zeros(phase, task))
        except (Exception, SystemExit) as failure:
            tell("take part" if task_name == POLL else task_name, failure)
            return make_reply(ReturnCode.EXECUTION_EXCEPTION)


def _open_site(
    own: Settings,
    site: str,
    assets: pathlib.Path,
    rules: Rules,
    ledger: SiteLedger | None,
    warn: Callable[[str], None],
) -> Any:
    if script := settings.filled_path(own.site_script, site=site, task=rules.name):
        if rules.records:
            raise JobError(
                f"this task protects each {rules.records.unit}, and a site's own script would neither clip nor add "
                f"noise; unset {settings.SITE_SCRIPT}"
            )
        if DataSettings.load(assets).columns:
            raise JobError(
                "this task prepares its own data.columns, and a site's own script would not do so alike; "
                f"unset {settings.SITE_SCRIPT}"
            )
        return ScriptSite(script, site, rules)
    prefer_onednn()
    from .compiled_site import CompiledSite  # Imports TensorFlow.

    return CompiledSite(site, assets, rules, ledger, warn, own.site_encoding)


def site_ledger(
    own: Settings, home: pathlib.Path, site: str, rules: RecordRules, *, simulated: bool
) -> SiteLedger:
    """The folder is not named for the task, since the server chooses that name."""
    folder, budget = settings.filled_path(own.site_dir, site=site), Budget.parse(own.site_budget)
    missing = []
    if not budget:
        missing.append(f'{BUDGET_SETTING} to the ε and δ that all its tasks may spend, as in "3 1e-4"')
    if not folder:
        missing.append(f"{settings.SITE_DIR} to a private folder that outlives jobs, for its ledger")
    if missing and not simulated:
        raise JobError(
            f"this task would spend ε = {rules.epsilon:.6g} and δ = {rules.delta:.6g} of each {rules.unit}'s privacy, "
            f"and this site has not agreed to that; its operator must set {', and '.join(missing)}. "
            "In the kit's local/task_builder.toml, write such a name in lower case and without TASK_BUILDER_"
        )
    return SiteLedger(folder or home / LEDGERS / site, budget)


def require_consent(own: Settings, *, simulated: bool) -> None:
    """For a task that does not protect each record."""
    found = (
        "this task has no unit: RECORD or PERSON, so the server would see this site's results without noise"
    )
    consent = f"set {settings.SITE_TRUSTS_SERVER}=true"
    if Budget.parse(own.site_budget):
        raise JobError(
            f"{found}, and {BUDGET_SETTING} would limit nothing; to run it all the same, the site's "
            f"operator must unset that, and {consent}"
        )
    if not (own.site_trusts_server or simulated):
        raise JobError(f"{found}; to allow that, the site's operator must {consent}")


def _details(failure: BaseException) -> str:
    # A DataError explains itself. Its class is not imported, because that would import TensorFlow.
    explained = type(failure).__name__ == "DataError"
    return f"{failure}\n" if explained else "".join(traceback.format_exception(failure))


def _note_privately(log: pathlib.Path, heading: str, details: str) -> None:
    log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    with open(descriptor, "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {heading}:\n{details}\n")
