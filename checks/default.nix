# `nix flake check`. A cell checks its own kernels, so building one is a check.
{
  callPackage,
  cells,
  matrix,
  ...
}:
let
  crossDefaults = map (platform: "${platform}-${matrix.defaultName}") (builtins.attrNames matrix.axes.platforms);
  covering = builtins.groupBy (name: name) (matrix.axes.covering ++ crossDefaults);
in
builtins.intersectAttrs covering cells
// {
  cells-agree = callPackage ./cells-agree.nix { };
  clippy = callPackage ./clippy.nix { };
  python-tests = callPackage ./python-tests.nix { };
  rustfmt = callPackage ./rustfmt.nix { };
  tests = callPackage ./tests.nix { };
}
