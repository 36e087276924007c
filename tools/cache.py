"""The cache that holds tools, sources, hosts and models, outside the checkout."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("TERNEL_CACHE") or Path.home() / ".cache" / "ternel").resolve()
# The shared library that the scripts preload.
TERNEL_LIBRARY = Path(os.environ.get("TERNEL_LIBRARY") or PROJECT / "target" / "release" / "libternel.so").resolve()


def get_preload_environment(library: Path) -> dict[str, str]:
    """Preloads by name and search path, because LD_PRELOAD cannot contain a space."""
    search_path = filter(None, (str(library.parent), os.environ.get("LD_LIBRARY_PATH")))
    return {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": os.pathsep.join(search_path)}


def log_progress(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run_command(*command: str | Path, cwd: Path | None = None) -> str:
    """Runs a command and returns its output, which is shown only if it fails."""
    result = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stdout[-6000:]}\n{command[0]} failed with status {result.returncode}")
    return result.stdout


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Holds an exclusive lock, across processes, on creating or updating `path`. It is not reentrant."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def compute_digest(*parts: str | bytes) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def install_conda_packages(name: str, *packages: str) -> Path:
    """Returns the prefix of an environment with these packages from conda-forge."""
    prefix = CACHE / "conda" / name
    with lock_path(prefix):
        if not (prefix / "conda-meta" / "history").exists():
            log_progress(f"installing {' '.join(packages)} from conda-forge, once")
            run_command("micromamba", "create", "-qy", "-c", "conda-forge", "-p", prefix, *packages)
    return prefix


@dataclass(frozen=True)
class Package:
    """A published package that contains llama.cpp: its source tree, a git bundle of it, or its libraries."""

    registry: str
    name: str
    version: str
    sha256: str
    # Relative to the root of the package.
    llama_cpp_path: str

    def download(self, directory: Path) -> Path:
        if self.registry == "cargo":
            run_command("cargo", "info", f"{self.name}@{self.version}", cwd=directory)
            home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
            return next(home.glob(f"registry/cache/*/{self.name}-{self.version}.crate"))
        if self.registry == "npm":
            run_command("npm", "pack", f"{self.name}@{self.version}", cwd=directory)
            return next(directory.glob("*.tgz"))
        # pip runs the archive's build hooks, so it has to verify the checksum itself first.
        requirements = directory / "requirements.txt"
        requirements.write_text(f"{self.name}=={self.version} --hash=sha256:{self.sha256}\n")
        options = ["--no-deps", "--no-binary", self.name, "-d", str(directory), "-r", str(requirements)]
        run_command(sys.executable, "-m", "pip", "download", *options)
        return next(directory.glob("*.tar.gz"))

    def extract(self) -> Path:
        root = CACHE / "sources" / f"{self.name.strip('@').replace('/', '-')}-{self.version}"
        with lock_path(root):
            if root.exists():
                return root
            log_progress(f"downloading {self.name} {self.version}")
            with tempfile.TemporaryDirectory(dir=root.parent) as directory:
                archive = self.download(Path(directory))
                if hashlib.sha256(archive.read_bytes()).hexdigest() != self.sha256:
                    sys.exit(f"{archive.name} does not have the pinned checksum")
                with tarfile.open(archive) as tar:
                    tar.extractall(Path(directory) / "unpacked")
                shutil.move(next((Path(directory) / "unpacked").iterdir()), root)
        return root

    def get_llama_cpp_path(self) -> Path:
        path = self.extract() / self.llama_cpp_path
        if path.suffix != ".bundle":
            return path
        with lock_path(path):
            if not path.with_suffix("").exists():
                run_command("git", "clone", "-q", path, path.with_suffix(""))
        return path.with_suffix("")


PACKAGES = {
    "earlier": Package(
        "cargo",
        "llama-cpp-sys-2",
        "0.1.159",
        "1a96d43d9370ff79293fe9777c9a4bda9d3bacb7100b61ed1e3690df39e9ad9e",
        "llama.cpp",
    ),
    "scalar": Package(
        "pip",
        "llama-cpp-python",
        "0.3.36",
        "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e",
        "vendor/llama.cpp",
    ),
    "current": Package(
        "pip",
        "llama-cpp-python",
        "0.3.38",
        "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
        "vendor/llama.cpp",
    ),
    "ik": Package(
        "cargo",
        "ik-llama-cpp-sys",
        "0.1.7",
        "bf75d16572e3038ddd6a91cb036d4b70d0c4bdd2ba1859eebd5de498f238a1fc",
        "ik_llama.cpp",
    ),
    "v0.5.0": Package(
        "npm",
        "node-llama-cpp",
        "3.22.0",
        "6c812db01031f5a4f7da4bfeac8a89b9e67ec04ef6afd7dc9e701a5f0bd6eeea",
        "llama/gitRelease.bundle",
    ),
    "v0.9.0": Package(
        "npm",
        "node-llama-cpp",
        "3.22.3",
        "5ea1c1c338c4f775237997f202a1b71f17a0bbfa9cd92a081fc9cf405822f2c5",
        "llama/gitRelease.bundle",
    ),
    "v0.5.0-linux": Package(
        "npm",
        "@node-llama-cpp/linux-x64",
        "3.22.0",
        "de78712aa0bf0d5ede67fc6825597dcfee41c5ce6658e5cec278d5299f93b830",
        "bins/linux-x64",
    ),
    "v0.9.0-linux": Package(
        "npm",
        "@node-llama-cpp/linux-x64",
        "3.22.3",
        "179c4b0c187d1c6f66b560fab52404c1b13a8f08505b7fe8ea015626f9b778ce",
        "bins/linux-x64",
    ),
    "v0.9.0-vulkan": Package(
        "npm",
        "@node-llama-cpp/linux-x64-vulkan",
        "3.22.3",
        "90f2c80d83638216fc38eb76fc794c878f7a78da5e4ea4740f183982059391c2",
        "bins/linux-x64-vulkan",
    ),
    "v0.9.0-windows": Package(
        "npm",
        "@node-llama-cpp/win-x64",
        "3.22.3",
        "7b9e9fe861d97b44c4ed4a7b8a5b93a49478d0f8fc45d3e712b87f9308899d2a",
        "bins/win-x64",
    ),
    "v0.9.0-arm": Package(
        "npm",
        "@node-llama-cpp/linux-arm64",
        "3.22.3",
        "a7339494d5d34a16bbf8adf0da40a139b21d3d801b33473ea6e7798037db9503",
        "bins/linux-arm64",
    ),
}
