"""An admin's startup kit, as `nvflare provision` wrote it."""

import dataclasses
import importlib.util
import json
import os
import pathlib

from task_builder.support.diagnostics import InputError, TaskBuilderError, printable

_SETTINGS = "startup/fed_admin.json"


@dataclasses.dataclass(frozen=True)
class AdminKit:
    folder: pathlib.Path
    user: str  # Empty in POC mode, where the certificate names the user.
    server: str  # Its project and address, for messages and for the journal.


def read_kit(path: str | os.PathLike[str]) -> AdminKit:
    folder = pathlib.Path(os.path.expanduser(path))

    def refusal(reason: str) -> InputError:
        help = f"give the folder that `nvflare provision` made for an admin, which holds {_SETTINGS}"
        return InputError.of(f"this is not an admin's kit: {reason}", help, at=folder)

    try:
        admin = json.loads((folder / _SETTINGS).read_bytes())["admin"]
        server = printable(f"{admin['project_name']} at {admin['host']}:{admin['port']}")
        kit = AdminKit(folder.absolute(), str(admin["username"]), server)
    except OSError as failure:
        raise refusal(f"cannot read {_SETTINGS}: {failure.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise refusal(f"{_SETTINGS} is damaged, or is not from NVFlare 2.9") from None
    if not importlib.util.find_spec("nvflare"):
        raise TaskBuilderError.of("--nvflare needs NVFlare", 'pip install "nvflare>=2.9,<2.10"')
    return kit
