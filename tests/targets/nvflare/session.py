"""A stand-in for NVFlare's admin session, for states that a real server is slow or hard to put in."""

import json
import pathlib
import shutil
import types


class Session:
    def __init__(self, workspace):
        self.workspace = workspace  # Of every job that has ended.
        self.connections, self.listed, self.tokens, self.files, self.failure = 0, [], [], set(), None
        self.api = self
        self.answer, self.commands, self.clients, self.processes = None, [], {}, None

    def connect(self, *arguments, **options):
        self.connections += 1
        return self

    def close(self):
        pass

    def get_system_info(self):
        running = [each["job_id"] for each in self.listed if each["status"] == "RUNNING"]
        jobs = [
            types.SimpleNamespace(job_id=key)
            for key in (running if self.processes is None else self.processes)
        ]
        return types.SimpleNamespace(server_info=types.SimpleNamespace(start_time=1.0), job_info=jobs)

    def set_timeout(self, seconds):
        pass

    def get_connected_client_list(self):
        return list(self.clients)

    def get_client_job_status(self):
        """`clients` has the id of each one's job, or its status."""
        return [
            {
                "client_name": name,
                **({"status": "started", "job_id": job} if "job-" in job else {"status": job}),
            }
            for name, job in self.clients.items()
        ]

    def do_app_command(self, job_id, topic, request):
        self.commands.append(request)
        return self.answer

    def clone_job(self, job_id):
        name, clone = (
            next(each["name"] for each in self.listed if each["job_id"] == job_id),
            len(self.listed) + 1,
        )
        meta = {"job_id": f"job-{clone}", "name": name, "status": "SUBMITTED", "cloned_from": job_id}
        self.listed.append(meta | {"submit_time": clone})
        return meta["job_id"]

    def abort_job(self, job_id):
        next(each for each in self.listed if each["job_id"] == job_id)["status"] = "FINISHED:ABORTED"

    def list_jobs(self, detailed):
        return self.listed

    def submit_job(self, path, submit_token):
        self.tokens.append(submit_token)
        if self.failure:
            raise self.failure
        folder, job_id = pathlib.Path(path), f"job-{len(self.listed) + 1}"
        self.files = {str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()}
        meta = json.loads((folder / "meta.json").read_text())
        self.listed.append(meta | {"job_id": job_id, "status": "SUBMITTED", "last_schedule_time": 2.0})
        return job_id

    def download_job_result(self, job_id, destination):
        shutil.copytree(self.workspace, pathlib.Path(destination, job_id, "workspace"))
        return str(pathlib.Path(destination, job_id))
