"""Lays a report, a run, a plan or an audit out as sections."""
