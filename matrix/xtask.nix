# The builder, from its own two crates, so that an edit to host code recompiles no kernel.
{
  lib,
  stdenv,
  makeWrapper,
  rust,
  sources,
}:
rust.craneLib.buildPackage (
  rust.common
  // {
    pname = "warpcell-xtask";
    src = sources.xtask;
    cargoArtifacts = rust.dependencies;
    # Not --locked: cargo drops the absent members from its copy of the lock. Only locked crates are vendored.
    cargoExtraArgs = "--offline --package xtask";
    nativeBuildInputs = [ makeWrapper ];
    # NVRTC's builtins need the C++ runtime.
    postFixup = ''
      wrapProgram "$out/bin/xtask" --prefix LD_LIBRARY_PATH : ${lib.makeLibraryPath [ stdenv.cc.cc ]}
    '';
    meta = {
      description = "Builds and checks warpcell's cells";
      mainProgram = "xtask";
    };
  }
)
