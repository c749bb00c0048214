# Crane for one platform and profile, with the dependencies compiled. Nothing here knows of CUDA or SMs.
{
  lib,
  crane,
  sources,
  targetPkgs,
  profile,
}:
let
  inherit ((lib.importTOML ../Cargo.toml).workspace) package;
  inherit (targetPkgs.stdenv) buildPlatform hostPlatform;
  buildsXtask = profile == "release" && buildPlatform.system == hostPlatform.system;
in
rec {
  version = "${package.rust-version}.0";
  craneLib = (crane.mkLib targetPkgs).overrideToolchain (
    pkgs:
    pkgs.rust-bin.stable.${version}.minimal.override {
      extensions = [
        "clippy"
        "rustfmt"
      ];
    }
  );

  hostSelection = "--locked --workspace --exclude xtask";
  common = {
    pname = "warpcell";
    inherit (package) version;
    strictDeps = true;
    # A cross stdenv skips the check phase in silence, so tests are derivations of their own.
    doCheck = false;
    cargoVendorDir = craneLib.vendorCargoDeps { cargoLock = ../Cargo.lock; };
    CARGO_PROFILE = if profile == "debug" then "dev" else "release";
  };

  dependencies = craneLib.buildDepsOnly (
    common
    // {
      src = sources.host;
      buildPhaseCargoCommand = ''
        cargoWithProfile build ${hostSelection}
        ${lib.optionalString buildsXtask "cargoWithProfile build --locked --package xtask"}
      '';
    }
  );
}
