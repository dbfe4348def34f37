"""build_task deploy"""

import argparse

import task_builder
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag, comma_separated, from_flags

_TEXTS = {
    "root": ("HOST", "the name that leads to the root (default: localhost, which puts all on one machine)"),
    "host": ("HOST", "the name that leads devices to the load balancer"),
    "certificate": (
        "FILE",
        "the load balancer's chain of certificates (default: a self-signed one, for a trial)",
    ),
    "certificate_key": ("FILE", "its private key"),
    "key": (
        "URL|FILE",
        "the public keys of your sign-in service (default: the deployment's own, for a trial)",
    ),
    "audience": (
        "TEXT",
        "the tokens' aud or client_id (default: the population's name; required with a URL)",
    ),
    "issuer": ("TEXT", "the tokens' iss (default: any)"),
    "keyholder": ("HOST", "the machine of the second party to secure aggregation"),
    "keyholder_key": ("FILE", "its keyholder.pub"),
}
_LISTS = {
    "leaves": ("HOSTS|N", "each leaf's host; or on one machine, their number (default: 2)"),
    "sites": ("NAMES", "the names of hospitals or other sites, in place of leaves"),
    "origins": ("URLS", "the web pages that may join, such as https://app.example.com"),
}
_PORTS = {
    "port": "the load balancer's (default: 443, or 8443 on one machine)",
    "root_port": "NVFlare's, at the root (default: 8002)",
    "leaf_port": "a gateway's (default: 8340)",
    "keyholder_port": "the keyholder's (default: 8350)",
}


def add_flags(parser: Parser) -> None:
    parser.flag(
        "output", "the deployment's folder. It remembers the other flags", required=True, metavar="DIR"
    )
    for name, (metavar, help) in _TEXTS.items():
        parser.flag(name, help, metavar=metavar)
    for name, (metavar, help) in _LISTS.items():
        parser.flag(name, help, action="extend", type=comma_separated, default=[], metavar=metavar)
    for name, help in _PORTS.items():
        parser.flag(name, help, type=int, metavar="N")
    parser.flag(
        "tokens", "issue this many tokens for a trial, good for 30 days", type=int, default=0, metavar="N"
    )
    parser.switch("renew", "renew each certificate now, and not only in its last 60 days")
    parser.switch("run", "then run it all on this machine, until Ctrl-C")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    console.after_interruption = "run the same command again to finish the deployment"
    if len(flags.leaves) == 1 and flags.leaves[0].isdecimal():
        flags.leaves = int(flags.leaves[0])
    done = task_builder.deploy(flags.output, from_flags(task_builder.DeployOptions, flags))
    for warning in done.warnings:
        console.tell(str(warning))
    console.show_result(done, flags.format)
    if flags.run:
        console.after_interruption = "the deployment has stopped, and the same command resumes its tasks"
        console.tell(f"Running until Ctrl-C. Each service's log is in {done.folder}/*/state.")
        done.run(console.tell)
