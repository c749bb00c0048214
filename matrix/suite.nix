# The full conformance suite of one pack, on the simulator. Its output is the report.
{
  runCommand,
  cell,
  host,
  pack,
  sources,
  xtask,
  xtaskCache,
}:
runCommand "warpcell-suite-${cell.name}" { nativeBuildInputs = [ xtask ]; } ''
  ${xtaskCache [ ]}
  cd ${sources.matrix}
  xtask suite ${cell.name} --host ${host} --rust ${host.rustVersion} --parts ${pack} --out "$out"
''
