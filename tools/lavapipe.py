"""Prints the path of the driver manifest of lavapipe, Mesa's software Vulkan device."""

from pathlib import Path

from cross import install_debian_packages

MANIFEST_DIRECTORY, MANIFEST_PATTERN = Path("/usr/share/vulkan/icd.d"), "lvp_icd*.json"

if not any(MANIFEST_DIRECTORY.glob(MANIFEST_PATTERN)):
    install_debian_packages("lavapipe", "mesa-vulkan-drivers", "libvulkan1")
# Where 32-bit drivers are installed too, `x86_64` sorts after `i686`.
print(max(MANIFEST_DIRECTORY.glob(MANIFEST_PATTERN)))
