@echo off
rem Builds libquern-hip.dll beside quern.exe with AMD's HIP SDK: build-hip [gfx1201]
setlocal EnableDelayedExpansion
if not exist "%HIP_PATH%\bin\clang++.exe" (
    echo Install AMD's HIP SDK and the Visual Studio Build Tools that it needs, and open a new terminal.
    exit /b 1
)
set architecture=%~1
if "%architecture%"=="" for /f %%a in ('"%HIP_PATH%\bin\amdgpu-arch.exe"') do (
    set found=%%a
    if not "!found:~0,4!"=="gfx9" if not "!found:~0,6!"=="gfx101" set architecture=!architecture!,%%a
)
if "%architecture%"=="" set architecture=gfx1201
if "%architecture:~0,1%"=="," set architecture=%architecture:~1%
cd /d "%~dp0hip-source"
set host=base\parallel.cpp base\system.cpp base\units.cpp base\windows\system.cpp device\host_tiles.cpp device\interface_digest.cpp device\kv_tile.cpp device\trace.cpp formats\table_runs.cpp
for %%f in (backends\gpu\*.cpp) do set host=!host! %%f
set kernels=backends\hip\runtime.cpp
for %%f in (backends\gpu\kernels\*.cpp) do set kernels=!kernels! %%f
"%HIP_PATH%\bin\clang++.exe" -std=c++20 -O3 -shared -I. -DFMT_HEADER_ONLY -DNOMINMAX -DWIN32_LEAN_AND_MEAN -D_CRT_SECURE_NO_WARNINGS ^
    -DQUERN_GPU_PLATFORM=\"backends/hip/platform.h\" -DQUERN_HIP_ARCHITECTURES=\"%architecture%\" --offload-arch=%architecture% ^
    -x c++ %host% -x hip %kernels% --hip-link -lws2_32 -o ..\libquern-hip.dll || exit /b 1
..\quern.exe devices
