# Builds Quern on Windows into build\, and runs `quern ARGS...`. docs/install.md says what it needs.
$ErrorActionPreference = "Stop"
$root = Split-Path $PSScriptRoot
foreach ($name in "VCPKG_ROOT", "VULKAN_SDK", "QUERN_JS_LIBRARIES") {
    if (-not (Test-Path "env:$name")) { throw "set $name; see docs/install.md" }
}
if (-not (Test-Path "$root\build\build.ninja")) { cmake -S $root --preset windows "-DCMAKE_PREFIX_PATH=$env:VULKAN_SDK" }
cmake --build "$root\build"
if ($LASTEXITCODE -eq 0) { & "$root\build\quern.exe" @args }
exit $LASTEXITCODE
