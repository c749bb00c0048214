# The Python tests pass on the default cell's wheel. Those that need PyTorch or a GPU are skipped, and say so.
{
  runCommand,
  python3,
  defaultCell,
  sources,
}:
let
  python = python3.withPackages (packages: [
    packages.numpy
    packages.pytest
  ]);
in
runCommand "warpcell-python-tests"
  {
    nativeBuildInputs = [ python ];
    WARPCELL_CELL = defaultCell;
  }
  ''
    export PYTHONPATH=$TMPDIR/site
    python3 -m zipfile --extract ${defaultCell}/share/warpcell/*.whl "$PYTHONPATH"
    cd ${sources.checks}
    python3 -m pytest -rfEs -p no:cacheprovider crates/python/tests
    touch "$out"
  ''
