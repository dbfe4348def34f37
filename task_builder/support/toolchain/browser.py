"""The files that a page needs to run the browser client: our modules, and LiteRT.js, which npm fetches."""

import base64
import dataclasses
import hashlib
import json
import pathlib
import subprocess
import tarfile

from task_builder.runtime.files import staged
from task_builder.support import toolchain
from task_builder.support.diagnostics import TaskBuilderError

LITERT_VERSION = "2.5.3"
# For a page's <script type="importmap">. Its script can then `import { DeviceClient } from "task_builder"`.
IMPORT_MAP = json.dumps(
    {
        "imports": {
            "task_builder": "/task_builder/index.js",
            "@litertjs/core": "/litertjs/core/dist/index.js",
            "@litertjs/wasm-utils": "/litertjs/wasm-utils/dist/index.js",
        }
    }
)
_MODULES = pathlib.Path(__file__).parents[2] / "browser"


@dataclasses.dataclass(frozen=True)
class Package:
    name: str  # Within @litertjs.
    sha512: str  # In base64, as package-lock.json has it.
    files: tuple[str, ...]

    @property
    def pin(self) -> str:
        return f"@litertjs/{self.name}@{LITERT_VERSION}"


PACKAGES = (
    Package(
        "core",
        "PlGmbMOq9WitX7FO0jhbdJw9GthatsyuCQXjTt/wJZo0FLaw48q4tz8IwqgqCIkviYGr9OFDL1kCnN4nzWoyJQ==",
        (
            "dist/index.js",
            "wasm/litert_wasm_internal.js",
            "wasm/litert_wasm_internal.wasm",
            "wasm/litert_wasm_compat_internal.js",  # For browsers without relaxed SIMD.
            "wasm/litert_wasm_compat_internal.wasm",
        ),
    ),
    Package(
        "wasm-utils",
        "4fJiw6tBQnIs+0jH/OQ16nYOiSl8/+zZnn5h2ul8aTKHi05sVqZW580Tmk78pC2kT39A9OYBVdFawteZ/sI1kQ==",
        ("dist/index.js",),
    ),
)


def browser_files() -> dict[str, pathlib.Path]:
    """The file to serve at each URL path. The first call fetches LiteRT.js into the user's cache folder."""
    files = {f"/task_builder/{path.name}": path for path in sorted(_MODULES.glob("*.js"))}
    for package in PACKAGES:
        folder = toolchain.cache_root() / f"litertjs-{package.name}-{LITERT_VERSION}"
        paths = {f"/litertjs/{package.name}/{name}": folder / name for name in package.files}
        try:
            if not all(path.is_file() for path in paths.values()):
                _fetch(package, folder)
        except OSError as problem:
            raise TaskBuilderError.of(
                f"cannot keep LiteRT.js in {folder.parent}: {problem.strerror or problem}",
                "set XDG_CACHE_HOME to a writable folder with 50 MB free",
            ) from problem
        files |= paths
    return files


def _fetch(package: Package, folder: pathlib.Path) -> None:
    if toolchain.fetching_is_forbidden():
        raise TaskBuilderError.of(
            f"{package.pin} is not in {folder.parent}, and {toolchain.NO_FETCH_VARIABLE} forbids fetching it",
            "run this once without that variable",
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staged(folder, sweep=True) as new:
        archive = _download(package, new.parent)
        if hashlib.sha512(archive.read_bytes()).digest() != base64.b64decode(package.sha512):
            raise TaskBuilderError.of(
                f"the {package.pin} that npm fetched has the wrong hash", "check npm's registry setting"
            )
        with tarfile.open(archive) as contents:
            for name in package.files:
                member = contents.extractfile(f"package/{name}")
                assert member is not None
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(member.read())


def _download(package: Package, folder: pathlib.Path) -> pathlib.Path:
    try:
        subprocess.run(
            ["npm", "pack", "--ignore-scripts", "--loglevel=error", package.pin],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=True,
        )
    except FileNotFoundError:
        raise TaskBuilderError.of(
            "a browser needs LiteRT.js, and npm, which fetches it, is not on PATH", "install Node.js"
        ) from None
    except subprocess.CalledProcessError as failure:
        first_words = "".join(f"\n    {line.strip()}" for line in failure.stderr.strip().splitlines()[:4])
        raise TaskBuilderError.of(
            f"npm could not fetch {package.pin}:{first_words}", "check the network and npm's settings"
        ) from None
    return folder / f"litertjs-{package.name}-{LITERT_VERSION}.tgz"
