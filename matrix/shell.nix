# What `cargo xtask` and the formatters need.
{
  lib,
  stdenv,
  clang-tools,
  python3,
  ruff,
  rust,
}:
rust.craneLib.devShell {
  packages = [
    clang-tools
    ruff
    (python3.withPackages (python: [
      python.mypy
      python.pip
    ]))
  ];
  # NVRTC's builtins and NumPy's wheel need the C++ runtime.
  LD_LIBRARY_PATH = lib.makeLibraryPath [ stdenv.cc.cc ];
}
