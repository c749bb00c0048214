# The pinned wheel of one of a cell's libraries. NVRTC runs where the cell is built, the rest where it is used.
{
  lib,
  fetchPypi,
  matrix,
}:
cell: library:
let
  pin = matrix.pin cell library (if library == "nvrtc" then cell.buildSystem else cell.system);
  part = builtins.elemAt (lib.splitString "-" (lib.removeSuffix ".whl" pin.file));
  wheel = fetchPypi {
    format = "wheel";
    pname = part 0;
    version = part 1;
    dist = part 2;
    python = part 2;
    abi = part 3;
    platform = part 4;
    inherit (pin) sha256;
  };
in
assert lib.assertMsg (wheel.name == pin.file) "fetchPypi would download ${wheel.name}, not ${pin.file}";
wheel.overrideAttrs (old: {
  meta = old.meta or { } // {
    license = lib.licenses.unfreeRedistributable;
  };
})
