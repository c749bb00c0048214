# Clippy finds nothing, in any target.
{ rust, sources }:
let
  arguments = rust.common // {
    pname = "warpcell-lint";
    src = sources.checks;
  };
in
rust.craneLib.cargoClippy (
  arguments
  // {
    cargoArtifacts = rust.craneLib.buildDepsOnly (
      arguments // { buildPhaseCargoCommand = "cargoWithProfile check --locked --workspace --all-targets"; }
    );
    cargoClippyExtraArgs = "--workspace --all-targets -- --deny warnings";
    doInstallCargoArtifacts = false;
  }
)
