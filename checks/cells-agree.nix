# The flake and xtask have the same cells, and refuse the others in the same words.
{
  lib,
  runCommand,
  jq,
  buildSystem,
  matrix,
  sources,
  xtask,
  xtaskCache,
}:
let
  requests = matrix.typedRequests buildSystem;
  # A stride that is prime to the axes' sizes reaches every kind of refusal.
  sampled = lib.ifilter0 (index: _: lib.mod index 31 == 0) (builtins.attrNames requests);
  refused = builtins.filter (name: matrix.refusal requests.${name} != null) sampled;
in
runCommand "warpcell-cells-agree"
  {
    nativeBuildInputs = [
      jq
      xtask
    ];
    cells = builtins.toJSON matrix.cells;
    refusals = lib.concatMapStrings (name: "error: ${matrix.refusal requests.${name}}\n") refused;
    passAsFile = [
      "cells"
      "refusals"
    ];
  }
  ''
    ${xtaskCache [ ]}
    cd ${sources.matrix}
    diff <(jq --sort-keys . "$cellsPath") <(xtask cells --json | jq --sort-keys .)
    diff "$refusalsPath" <(for name in ${toString refused}; do xtask build "$name" 2>&1 || true; done)
    touch "$out"
  ''
