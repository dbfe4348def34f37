"""Compiles a spec and a model into a differentially private federated learning task.

These names are the whole public API. Each is imported when first used, so that nobody waits for a part they
do not need.
"""

import importlib

TYPE_CHECKING = False  # Importing typing would lengthen the moment before the command can handle Ctrl-C.
if TYPE_CHECKING:
    from typing import Any

    from task_builder.api.approve import Approval as Approval
    from task_builder.api.approve import ApproveOptions as ApproveOptions
    from task_builder.api.approve import approve as approve
    from task_builder.api.approve import list_approvals as list_approvals
    from task_builder.api.approve import withdraw_approval as withdraw_approval
    from task_builder.api.audit import audit as audit
    from task_builder.api.build import build as build
    from task_builder.api.check import Options as Options
    from task_builder.api.check import check as check
    from task_builder.api.deploy import Deployment as Deployment
    from task_builder.api.deploy import deploy as deploy
    from task_builder.api.deploy.options import DeployOptions as DeployOptions
    from task_builder.api.export import export as export
    from task_builder.api.keyholder import Keyholder as Keyholder
    from task_builder.api.plan import plan as plan
    from task_builder.api.rehearse import rehearse as rehearse
    from task_builder.api.simulate import simulate as simulate
    from task_builder.api.status import ServerStatus as ServerStatus
    from task_builder.api.status import Status as Status
    from task_builder.api.status import server_status as server_status
    from task_builder.api.status import status as status
    from task_builder.api.tune import tune as tune
    from task_builder.api.upload import Upload as Upload
    from task_builder.api.upload import UploadOptions as UploadOptions
    from task_builder.api.upload import upload as upload
    from task_builder.api.watch import Stopped as Stopped
    from task_builder.api.watch import stop as stop
    from task_builder.api.watch import watch as watch
    from task_builder.bundle.reading import Bundle as Bundle
    from task_builder.bundle.reading import load_bundle as load_bundle
    from task_builder.local.runs.options import RehearsalOptions as RehearsalOptions
    from task_builder.local.runs.options import SimulationOptions as SimulationOptions
    from task_builder.local.runs.options import TuneOptions as TuneOptions
    from task_builder.local.runs.recalibration import Recalibration as Recalibration
    from task_builder.local.runs.run_folder import Simulation as Simulation
    from task_builder.local.tune.results import Tuning as Tuning
    from task_builder.proto.report_pb2 import TaskReport as TaskReport
    from task_builder.proto.spec_pb2 import TaskConfig as TaskConfig
    from task_builder.report.sections.canaries import Audit as Audit
    from task_builder.report.sections.planning import Planning as Planning
    from task_builder.runtime.device.client import DeviceClient as DeviceClient
    from task_builder.runtime.device.joining import device_spending as device_spending
    from task_builder.runtime.device.joining import join_task as join_task
    from task_builder.runtime.device.limits import DeviceLimits as DeviceLimits
    from task_builder.runtime.device.manifest import DeviceError as DeviceError
    from task_builder.runtime.device.predictor import Prediction as Prediction
    from task_builder.runtime.device.predictor import Predictor as Predictor
    from task_builder.support.diagnostics import Diagnostic as Diagnostic
    from task_builder.support.diagnostics import InputError as InputError
    from task_builder.support.diagnostics import TaskBuilderError as TaskBuilderError

_MODULES = {
    "Approval": "api.approve",
    "ApproveOptions": "api.approve",
    "Audit": "report.sections.canaries",
    "Bundle": "bundle.reading",
    "DeployOptions": "api.deploy.options",
    "Deployment": "api.deploy",
    "DeviceClient": "runtime.device.client",
    "DeviceError": "runtime.device.manifest",
    "DeviceLimits": "runtime.device.limits",
    "Diagnostic": "support.diagnostics",
    "InputError": "support.diagnostics",
    "Keyholder": "api.keyholder",
    "Options": "api.check",
    "Planning": "report.sections.planning",
    "Prediction": "runtime.device.predictor",
    "Predictor": "runtime.device.predictor",
    "Recalibration": "local.runs.recalibration",
    "RehearsalOptions": "local.runs.options",
    "ServerStatus": "api.status",
    "Simulation": "local.runs.run_folder",
    "SimulationOptions": "local.runs.options",
    "Status": "api.status",
    "Stopped": "api.watch",
    "TaskBuilderError": "support.diagnostics",
    "TaskConfig": "proto.spec_pb2",
    "TaskReport": "proto.report_pb2",
    "TuneOptions": "local.runs.options",
    "Tuning": "local.tune.results",
    "Upload": "api.upload",
    "UploadOptions": "api.upload",
    "approve": "api.approve",
    "audit": "api.audit",
    "build": "api.build",
    "check": "api.check",
    "deploy": "api.deploy",
    "device_spending": "runtime.device.joining",
    "export": "api.export",
    "join_task": "runtime.device.joining",
    "list_approvals": "api.approve",
    "load_bundle": "bundle.reading",
    "plan": "api.plan",
    "rehearse": "api.rehearse",
    "server_status": "api.status",
    "simulate": "api.simulate",
    "status": "api.status",
    "stop": "api.watch",
    "tune": "api.tune",
    "upload": "api.upload",
    "watch": "api.watch",
    "withdraw_approval": "api.approve",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> "Any":
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
