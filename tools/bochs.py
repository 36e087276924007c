"""Runs a program on Bochs's emulated Tiger Lake, which has AVX-512: `bochs.py PROGRAM [ARGUMENT...]`.

It boots Debian's kernel with only that program and its libraries, sets IN_BOCHS, and prints the program's output.
"""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cache import CACHE, log_progress, run_command
from cross import install_debian_packages

PACKAGES = ("bochs", "bochs-term", "bochsbios", "vgabios", "isolinux", "syslinux-common", "xorriso", "cpio")
TIMEOUT_SECONDS = 1200
INIT_SOURCE = r"""
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
int main(void) {
    int status = -1;
    if (fork() == 0) return execve("/program", (char *[]) {ARGUMENTS, NULL}, (char *[]) {"IN_BOCHS=1", NULL});
    wait(&status);
    printf("finished with status %d\n", status);
    return pause();
}
"""
# Bochs 2.7 misreports the size of the compacted register state, and the kernel would turn AVX off.
KERNEL_OPTIONS = "console=ttyS0,115200 quiet clearcpuid=xsaves,xsavec,pku,fsrm mitigations=off nokaslr acpi=off"
CONFIGURATION = """
megs: 256
cpu: model=tigerlake, ips=400000000
clock: sync=none
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial.txt
display_library: term
sound: driver=dummy
log: bochs.log
"""


def install_packages() -> None:
    if subprocess.run(["dpkg", "-s", *PACKAGES], capture_output=True, check=False).returncode != 0:
        install_debian_packages("Bochs", *PACKAGES)


def download_kernel() -> Path:
    path = CACHE / "bochs" / "vmlinuz"
    if not path.exists():
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            dependencies = run_command("apt-cache", "depends", "linux-image-cloud-amd64")
            package = re.findall(r"Depends: (linux-image\S+)", dependencies)[0]
            run_command("apt-get", "download", package, cwd=directory)
            run_command("dpkg-deb", "-x", next(directory.glob("*.deb")), directory)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(next(directory.glob("boot/vmlinuz*")), path)
    return path


def write_boot_image(directory: Path, program: Path, arguments: tuple[str, ...]) -> None:
    root, disc = directory / "root", directory / "disc"
    for library in re.findall(r"(/\S+) \(0x", run_command("ldd", program)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    shutil.copy(program, root / "program")
    (directory / "init.c").write_text(INIT_SOURCE.replace("ARGUMENTS", json.dumps(["program", *arguments])[1:-1]))
    run_command("cc", directory / "init.c", "-o", root / "init")
    disc.mkdir()
    run_command("sh", "-c", "find . | cpio -o -H newc > ../disc/initrd", cwd=root)
    for file in (download_kernel(), "/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32"):
        shutil.copy(file, disc)
    (disc / "isolinux.cfg").write_text(f"default l\nlabel l\nkernel vmlinuz\nappend initrd=initrd {KERNEL_OPTIONS}\n")
    boot_options = ("-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table")
    run_command("xorriso", "-as", "mkisofs", "-o", directory / "boot.iso", *boot_options, disc)


def run_bochs(directory: Path) -> str:
    """Returns what the guest wrote to its serial port."""
    (directory / "bochsrc").write_text(CONFIGURATION)
    # Debian's build starts in its debugger, and draws the screen on a terminal.
    (directory / "continue").write_text("c\n")
    serial, (screen, terminal) = directory / "serial.txt", pty.openpty()
    serial.touch()
    command = ["bochs", "-q", "-f", "bochsrc", "-rc", "continue"]
    environment = os.environ | {"TERM": "vt100"}
    bochs = subprocess.Popen(command, cwd=directory, stdin=terminal, stdout=terminal, stderr=terminal, env=environment)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while bochs.poll() is None and time.monotonic() < deadline:
            if select.select([screen], [], [], 1)[0]:
                os.read(screen, 1 << 16)
            if re.search(r"finished with status \d+\s|Kernel panic", serial.read_text(errors="replace")):
                break
    finally:
        bochs.kill()
    return serial.read_text(errors="replace")


def main(program: str, *arguments: str) -> None:
    install_packages()
    with tempfile.TemporaryDirectory() as name:
        write_boot_image(Path(name), Path(program), arguments)
        log_progress("booting Bochs")
        output = run_bochs(Path(name))
        print(output)
        if "finished with status 0" not in output:
            sys.exit(f"{(Path(name) / 'bochs.log').read_text()[-2000:]}\n{program} failed or timed out in Bochs")


if __name__ == "__main__":
    main(*sys.argv[1:])
