# The Rust tests pass against the default cell, with what `cargo xtask test` gives them.
{
  lib,
  stdenv,
  defaultCell,
  rust,
  sources,
  wheelOf,
  xtask,
  xtaskCache,
}:
rust.craneLib.mkCargoDerivation (
  rust.common
  // {
    pname = "warpcell-tests";
    src = sources.checks;
    cargoArtifacts = rust.dependencies;
    doInstallCargoArtifacts = false;
    WARPCELL_CELL = defaultCell;
    WARPCELL_XTASK = lib.getExe xtask;
    # xtask's own tests run it unwrapped, and NVRTC's builtins need the C++ runtime.
    LD_LIBRARY_PATH = lib.makeLibraryPath [ stdenv.cc.cc ];
    buildPhaseCargoCommand = ''
      ${xtaskCache [ (wheelOf defaultCell.cell "nvrtc") ]}
      cargoWithProfile test --locked --workspace --no-fail-fast
    '';
  }
)
