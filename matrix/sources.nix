# The files that each step reads, and no more: a README edit rebuilds nothing, and a kernel edit no Rust.
{ lib }:
let
  inherit (lib.fileset) unions difference maybeMissing fileFilter;

  crates = builtins.attrNames (lib.filterAttrs (_: type: type == "directory") (builtins.readDir ../crates));
  inEachCrate = path: unions (map (crate: maybeMissing (../crates + "/${crate}/${path}")) crates);

  workspace = unions [
    ../.cargo/config.toml
    ../Cargo.lock
    ../Cargo.toml
  ];
  data = unions [
    ./axes.toml
    ./pins.toml
  ];
  built = difference ../crates (
    unions (
      map inEachCrate [
        "bench"
        "benches"
        "examples"
        "tests"
      ]
    )
  );
  pythonPackage = ../crates/python/warpcell;
  code = difference built (lib.fileset.union kernels pythonPackage);
  kernels = inEachCrate "kernels";
  interfaces = fileFilter (file: file.name == "interface.h") ../crates;

  # Cargo wants a target in every member, even one that it does not build.
  xtaskModules = difference ../crates/xtask/src ../crates/xtask/src/main.rs;
  xtaskCrates = lib.fileset.intersection code (unions [
    ../crates/pack
    ../crates/xtask
  ]);

  source =
    files:
    lib.fileset.toSource {
      root = ../.;
      fileset = unions files;
    };
in
builtins.mapAttrs (_: source) {
  host = [
    workspace
    (difference code xtaskModules)
    interfaces
  ];
  xtask = [
    workspace
    xtaskCrates
  ];
  matrix = [ data ];
  kernels = [
    data
    kernels
  ];
  # What the manifest's source hash covers; crates/xtask/src/manifest.rs has the same lists.
  cell = [
    workspace
    data
    built
    ../LICENSE-APACHE
    ../LICENSE-MIT
  ];
  checks = [
    workspace
    data
    ../crates
    ../docs
    ../rustfmt.toml
    ../LICENSE-APACHE
    ../LICENSE-MIT
  ];
}
