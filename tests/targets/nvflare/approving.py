"""Run in a namespace: submits jobs to a provisioned site whose steward has approved two of them.

Arguments: two bundles that each fit the site's budget alone, and the site's table.
"""

import json
import os
import pathlib
import shutil
import sys
import time

import task_builder
from task_builder.local.rehearse.cluster import SERVER, Cluster, has_ended

SITE = "north"


def main(first, second, table):
    here = pathlib.Path.cwd()
    os.environ.update(
        TASK_BUILDER_SITE_DATA=table,
        TASK_BUILDER_SITE_DIR=str(here / "ledger"),
        TASK_BUILDER_SITE_BUDGET="2.1 1e-5",
    )
    server = {"TASK_BUILDER_SERVER_DIR": str(here / "server")}
    cluster = Cluster(here / "cluster", server, {SITE: {}}, here / "logs")
    kit = cluster.workspace(SITE)
    for bundle in (first, second):
        task_builder.approve(bundle, options=task_builder.ApproveOptions(nvflare=kit), agree=lambda _: True)
    changed = shutil.copytree(pathlib.Path(first, "nvflare"), here / "changed")
    code = changed / "app/custom/federated_job/targets/nvflare/job/executor.py"
    code.write_bytes(code.read_bytes().replace(b"The site's end", b"The site's End"))

    def outcome(job_id):
        while not has_ended(status := cluster.status(job_id)):
            cluster.check_running()
            time.sleep(0.2)
        return {"status": status, "reached_the_site": (kit / job_id).exists()}

    try:
        cluster.start(SERVER)
        cluster.start(SITE)
        found = {"changed": outcome(cluster.submit(changed))}
        upload = task_builder.UploadOptions(nvflare=cluster.admin_kit)
        found["approved"] = outcome(task_builder.upload(first, upload).job_id)
        found["past the budget"] = outcome(cluster.submit(pathlib.Path(second, "nvflare")))
    finally:
        cluster.kill(SERVER, SITE)
    (here / "outcome.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
