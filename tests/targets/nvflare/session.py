"""A stand-in for NVFlare's admin session, for states that a real server is slow or hard to put in."""

import json
import pathlib
import shutil
import types


class Session:
    def __init__(self, workspace):
        self.workspace = workspace  # Of every job that has ended.
        self.connections, self.listed, self.tokens, self.files, self.failure = 0, [], [], set(), None

    def connect(self, *arguments, **options):
        self.connections += 1
        return self

    def close(self):
        pass

    def get_system_info(self):
        return types.SimpleNamespace(server_info=types.SimpleNamespace(start_time=1.0))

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
