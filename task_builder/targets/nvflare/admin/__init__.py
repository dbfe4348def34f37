"""An administrator's side of a running NVFlare, for the nvflare and edge jobs."""
