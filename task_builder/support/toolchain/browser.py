"""The files that a page needs to run the browser client: our modules, and the packages that npm fetches."""

import base64
import dataclasses
import hashlib
import json
import pathlib
import posixpath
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
_HPKE = "/task_builder/dist/hpke"  # Where the npm package has its copy.


@dataclasses.dataclass(frozen=True)
class Package:
    name: str
    version: str
    sha512: str  # In base64, as package-lock.json has it.
    url: str  # The path that its files are served under.
    files: tuple[str, ...]  # A folder stands for all its modules.

    @property
    def pin(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def stem(self) -> str:
        """As npm names its archive."""
        return f"{self.name.removeprefix('@').replace('/', '-')}-{self.version}"


PACKAGES = (
    Package(
        "@litertjs/core",
        LITERT_VERSION,
        "PlGmbMOq9WitX7FO0jhbdJw9GthatsyuCQXjTt/wJZo0FLaw48q4tz8IwqgqCIkviYGr9OFDL1kCnN4nzWoyJQ==",
        "/litertjs/core",
        (
            "dist/index.js",
            "wasm/litert_wasm_internal.js",
            "wasm/litert_wasm_internal.wasm",
            "wasm/litert_wasm_compat_internal.js",  # For browsers without relaxed SIMD.
            "wasm/litert_wasm_compat_internal.wasm",
        ),
    ),
    Package(
        "@litertjs/wasm-utils",
        LITERT_VERSION,
        "4fJiw6tBQnIs+0jH/OQ16nYOiSl8/+zZnn5h2ul8aTKHi05sVqZW580Tmk78pC2kT39A9OYBVdFawteZ/sI1kQ==",
        "/litertjs/wasm-utils",
        ("dist/index.js",),
    ),
    Package(
        "@hpke/core",
        "1.10.1",
        "VZOk0rHC4vPsbW/fIRz7Q2IviSl0+9dRhP9yi/PmkKVKjj4vZDs1ufkN47twBFLZmiw37YFtTqBrxKAI7dlOrg==",
        f"{_HPKE}/core",
        ("esm",),
    ),
    Package(
        "@hpke/common",
        "1.13.0",
        "PqaJR89RWJQmt/WOGuBLrcrtXtEMbWu91XIbxDjKDTDgKvqvhlxOzQ9BAf9a0Q+yqqbTtQ0pK6KUyVi2WMehbA==",
        f"{_HPKE}/common",
        ("esm",),
    ),
)


def browser_files() -> dict[str, pathlib.Path]:
    """The file to serve at each URL path. The first call fetches the packages into the user's cache folder."""
    files = {f"/task_builder/{path.name}": path for path in sorted(_MODULES.glob("*.js"))}
    for package in PACKAGES:
        folder = toolchain.cache_root() / package.stem
        try:
            if not all((folder / name).exists() for name in package.files):
                _fetch(package, folder)
        except OSError as problem:
            raise TaskBuilderError.of(
                f"cannot keep {package.pin} in {folder.parent}: {problem.strerror or problem}",
                "set XDG_CACHE_HOME to a writable folder with 50 MB free",
            ) from problem
        paths = (path for path in folder.rglob("*") if path.is_file())
        files |= {f"{package.url}/{path.relative_to(folder).as_posix()}": path for path in paths}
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
            for name in _wanted(package, contents):
                member = contents.extractfile(f"package/{name}")
                assert member is not None
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(_with_paths(member.read(), f"{package.url}/{name}"))


def _wanted(package: Package, contents: tarfile.TarFile) -> list[str]:
    names = (name.removeprefix("package/") for name in contents.getnames())
    folders = tuple(f"{name}/" for name in package.files)
    return [
        name for name in names if name in package.files or (name.startswith(folders) and name.endswith(".js"))
    ]


def _with_paths(module: bytes, url: str) -> bytes:
    """So that HPKE loads with no import map. tools/copy_hpke.js does the same for the npm package."""
    common = posixpath.relpath(f"{_HPKE}/common/esm/mod.js", posixpath.dirname(url))
    return module.replace(b'"@hpke/common"', f'"{common}"'.encode())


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
            f"a browser needs {package.pin}, and npm, which fetches it, is not on PATH", "install Node.js"
        ) from None
    except subprocess.CalledProcessError as failure:
        first_words = "".join(f"\n    {line.strip()}" for line in failure.stderr.strip().splitlines()[:4])
        raise TaskBuilderError.of(
            f"npm could not fetch {package.pin}:{first_words}", "check the network and npm's settings"
        ) from None
    return folder / f"{package.stem}.tgz"
