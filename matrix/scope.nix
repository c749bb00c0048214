# Everything that one system builds. Each step is shared as widely as its inputs allow: nixpkgs and Rust
# once a platform, and a pack and its full suite once a CUDA version and SM.
inputs: matrix: buildSystem: named:
let
  inherit (inputs.nixpkgs) lib;

  pinned = lib.collect (node: node ? file) matrix.pins;
  nixpkgsFor = lib.genAttrs (builtins.attrNames matrix.cellsBySystem) (
    system:
    import inputs.nixpkgs {
      localSystem = buildSystem;
      crossSystem = system;
      overlays = [ inputs.rust-overlay.overlays.default ];
      config.allowUnfreePredicate = package: lib.any (pin: pin.file == package.name or null) pinned;
    }
  );
  pkgs = nixpkgsFor.${buildSystem};
  callPackage = pkgs.newScope scope;

  rustFor = builtins.mapAttrs (
    _: targetPkgs:
    lib.genAttrs [ "release" "debug" ] (
      profile: callPackage ./rust.nix { inherit (inputs) crane; inherit targetPkgs profile; }
    )
  ) nixpkgsFor;
  hosts = builtins.mapAttrs (_: builtins.mapAttrs (_: rust: callPackage ./host.nix { inherit rust; })) rustFor;

  # A pack is named by the plainest native cell that has it.
  packs = builtins.mapAttrs (_: cell: callPackage ./pack.nix { inherit cell; }) named;
  suites = builtins.mapAttrs (
    name: cell:
    callPackage ./suite.nix {
      inherit cell;
      pack = packs.${name};
      host = hosts.${buildSystem}.${cell.profile};
    }
  ) named;
  partsOf =
    cell: sm:
    let
      plainest = matrix.describe {
        inherit (cell) cuda profile;
        system = buildSystem;
        sms = [ sm ];
      };
    in
    [
      packs.${plainest.name}
      suites.${plainest.name}
    ];

  scope = rec {
    inherit
      matrix
      buildSystem
      pkgs
      callPackage
      ;
    sources = callPackage ./sources.nix { };
    rust = rustFor.${buildSystem}.release;
    xtask = callPackage ./xtask.nix { };
    wheelOf = callPackage ./wheel.nix { };
    xtaskCache = callPackage ./xtask-cache.nix { };

    build =
      cell:
      callPackage ./cell.nix {
        inherit cell;
        host = hosts.${cell.system}.${cell.profile};
        parts = builtins.concatMap (partsOf cell) cell.sms;
      };
    cells = builtins.mapAttrs (_: build) named;
    defaultCell = cells.${matrix.defaultName};
    # `seq` refuses an impossible cell before nixpkgs is fetched.
    unnamedCells = builtins.mapAttrs (
      _: request: builtins.seq (matrix.resolve request) build (matrix.resolve request)
    ) (removeAttrs (matrix.typedRequests buildSystem) (builtins.attrNames named));

    gpuChecks = builtins.mapAttrs (name: _: callPackage ../checks/gpu.nix { tree = cells.${name}; }) (
      lib.filterAttrs (_: cell: cell.cuda != null && cell.system == buildSystem) named
    );

    apps =
      builtins.mapAttrs
        (_: package: {
          type = "app";
          program = lib.getExe package;
          meta = { inherit (package.meta) description; };
        })
        {
          default = defaultCell;
          inherit xtask;
        };
  };
in
scope
