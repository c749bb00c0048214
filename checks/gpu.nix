# A cell's suite passes on a real GPU. It needs a builder with the `cuda` feature, so it is not in `checks`.
{ runCommand, tree }:
runCommand "warpcell-gpu-check-${tree.cell.name}" { requiredSystemFeatures = [ "cuda" ]; } ''
  mkdir "$out"
  ${tree}/bin/warpcell check --device cuda --json --junit "$out/junit.xml" > "$out/report.json"
''
