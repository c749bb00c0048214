# NCCL or cuBLASLt, as NVIDIA built it. It is a path of its own, outside the cell's closure.
{
  runCommand,
  unzip,
  matrix,
  wheelOf,
  cell,
  library,
}:
runCommand "warpcell-${library}" { nativeBuildInputs = [ unzip ]; } ''
  mkdir "$out"
  unzip -j ${wheelOf cell library} '*/${matrix.axes.libraries.${library}.files}*.so*' -d "$out/lib"
''
