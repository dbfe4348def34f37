"""A stand-in for ODP's task management server, and the outside check of a round."""

import importlib.util
import re
import threading
import urllib.parse

import pytest

from task_builder.proto.tasks_pb2 import CreateTaskRequest, CreateTaskResponse, GetTaskByIdResponse, Task
from tests.outside import SHARED
from tests.support.emulator import BUCKET, FaultyServer

URL_FIELDS = ("init_checkpoint_url", "client_only_plan_url", "server_phase_url")
_ROUTE = re.compile(r"/taskmanagement/v1/population/([^/:]+)(?::create-task|/tasks/(\d+):get)")


def _blocks(other, task):
    """A population has at most one active task of each kind."""
    return (
        other.population_name == task.population_name
        and other.status in (Task.CREATED, Task.OPEN)
        and other.info.WhichOneof("kind") == task.info.WhichOneof("kind")
    )


class TaskManagement(FaultyServer):
    """Each create makes a new task, with two URLs for each artifact, or fails as ODP's server does."""

    def __init__(self, storage):
        self.tasks, self.root, self.first_id = {}, f"gs://{BUCKET}", 3
        self.edit = lambda task: None
        self._storage, self._lock = storage, threading.Lock()
        super().__init__()

    def respond(self, method, path, headers, body):
        route = _ROUTE.fullmatch(path)
        if not route or (method == "GET") != bool(route[2]):
            return 404, {}, b""
        population = urllib.parse.unquote(route[1])
        if method == "GET":
            task = self.tasks.get(int(route[2]))
            if not task or task.population_name != population:
                return 404, {}, b""
            if task.status == Task.CREATED and self.has_started(task):
                task.status = Task.OPEN
            return 200, {}, GetTaskByIdResponse(task=task).SerializeToString()
        if headers["Content-Type"] != "application/x-protobuf":
            return 415, {}, b""
        task = CreateTaskRequest.FromString(body).task
        with self._lock:
            if len(population) > 64 or any(_blocks(other, task) for other in self.tasks.values()):
                return 500, {}, b""
            task.task_id, task.status = self.first_id + len(self.tasks), Task.CREATED
            self.tasks[task.task_id] = task
        for field in URL_FIELDS:
            getattr(task, field).extend(f"{self.root}/{task.task_id}/{copy}/{field}" for copy in "ab")
        self.edit(task)
        return 200, {}, CreateTaskResponse(task=task).SerializeToString()

    def end_tasks(self):
        for task in self.tasks.values():
            task.status = Task.COMPLETED

    def has_started(self, task):
        """As eager as a server could be: one copy of each artifact that the task needs is enough."""
        present = self._storage.urls()
        needed = URL_FIELDS if task.info.HasField("training_info") else URL_FIELDS[1:]
        return all(present.intersection(getattr(task, field)) for field in needed)

    def artifacts(self, task):
        """The checkpoint, the device's plan and the server's plan, having checked that all copies agree."""
        copies = [{self._storage.get(url) for url in getattr(task, field)} for field in URL_FIELDS]
        assert all(len(each) == 1 and None not in each for each in copies)
        return [each.pop() for each in copies]


def outside_round(folder, checkpoint, client_plan, plan):
    """Plays one round on three devices. Returns the next checkpoint and the metrics."""
    from task_builder.runtime.data import write_records
    from task_builder.runtime.schema import ExampleSchema, Feature
    from tests import builds

    script = SHARED / "tools" / "odp_round.py"
    if not script.exists():
        pytest.skip("the outside check of ODP's call sequence is not beside this checkout")
    spec = importlib.util.spec_from_file_location("odp_round", script)
    spec.loader.exec_module(odp_round := importlib.util.module_from_spec(spec))
    schema = ExampleSchema((Feature("x", "float32", (builds.FEATURES,)),), Feature("y", "int64", (1,)))
    records = [folder / f"client-{number}" for number in range(3)]
    for path, client in zip(records, builds.make_clients(), strict=True):
        write_records(path, builds.to_examples(schema, client))
    return odp_round.run_round(plan, client_plan, checkpoint, records)
