# The kernels of one CUDA version and SM.
{
  runCommand,
  cell,
  sources,
  wheelOf,
  xtask,
  xtaskCache,
}:
runCommand "warpcell-pack-${cell.name}" { nativeBuildInputs = [ xtask ]; } ''
  ${xtaskCache [ (wheelOf cell "nvrtc") ]}
  cd ${sources.kernels}
  xtask pack ${cell.name} --jobs "$NIX_BUILD_CORES" --out "$out"
''
