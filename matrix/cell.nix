# A cell's tree, checked where it is installed. `parts` are its packs and their full suites' reports.
{
  lib,
  runCommand,
  qemu-user,
  callPackage,
  cell,
  host,
  parts,
  sources,
  wheelOf,
  xtask,
  xtaskCache,
}:
let
  hasCuda = cell.cuda != null;
  libraries = lib.genAttrs [ "nccl" "cublaslt" ] (
    library: callPackage ./library.nix { inherit cell library; }
  );
in
runCommand "warpcell-${cell.name}-${host.version}"
  {
    nativeBuildInputs = [ xtask ] ++ lib.optional (cell.system != cell.buildSystem) qemu-user;
    disallowedRequisites = [
      xtask
      sources.cell
    ]
    ++ lib.optional hasCuda (wheelOf cell "nvrtc");
    passthru = { inherit cell; } // lib.optionalAttrs hasCuda libraries;
    meta = {
      description = "warpcell's ${cell.name} cell";
      license = [
        lib.licenses.mit
        lib.licenses.asl20
      ];
      mainProgram = "warpcell";
    };
  }
  ''
    ${xtaskCache [ ]}
    cd ${sources.cell}
    xtask stage ${cell.name} --host ${host} --rust ${host.rustVersion} --parts ${toString parts} --out "$out"
  ''
