"""The shader compiler that the scripts fetch by themselves."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import ROOT

ON_DEBIAN_12 = Path("/etc/os-release").exists() and "VERSION_CODENAME=bookworm" in Path("/etc/os-release").read_text()


@pytest.mark.skipif(not ON_DEBIAN_12, reason="this is not Debian 12")
def test_debian_12_gets_a_shader_compiler_with_cooperative_matrices(tmp_path):
    script = 'set -euo pipefail; source scripts/common.sh; backend_vulkan; printf "%s\\n" "${options[@]}"'
    # There is no micromamba on this path.
    environment = {**os.environ, "PATH": "/usr/sbin:/usr/bin", "XDG_CACHE_HOME": str(tmp_path), "VULKAN_SDK": ""}
    printed = subprocess.check_output(["bash", "-c", script], cwd=ROOT, env=environment, text=True)
    options = dict(line.split("=") for line in printed.splitlines())
    shader = ROOT / "src/backends/vulkan/shaders/gemm.comp"
    command = [options["-DQUERN_GLSLC"], "--target-env=vulkan1.3", "-DCOOPERATIVE", "-S", shader, "-o", "-"]
    assert "OpCooperativeMatrixMulAddKHR" in subprocess.check_output(command, text=True)
    assert "VK_KHR_cooperative_matrix" in Path(options["-DQUERN_VULKAN_HEADERS"], "vulkan/vulkan_core.h").read_text()
