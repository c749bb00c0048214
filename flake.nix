{
  description = "Attention kernels for LLM inference, built and checked for each platform, CUDA, NCCL and SM";

  inputs = {
    nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";
    crane.url = "github:ipetkov/crane";
    rust-overlay = {
      url = "github:oxalica/rust-overlay";
      inputs.nixpkgs.follows = "nixpkgs";
    };
  };

  outputs =
    { self, ... }@inputs:
    let
      # Names come from builtins alone, so the flake can be listed before any input is fetched.
      matrix = import ./matrix/cells.nix;
      scopes = builtins.mapAttrs (import ./matrix/scope.nix inputs matrix) matrix.cellsBySystem;
      eachSystem = output: builtins.mapAttrs (_: output) scopes;
    in
    {
      lib = {
        inherit (matrix) cells;
        mkCell =
          arguments:
          let
            cell = matrix.describe arguments;
          in
          scopes.${cell.buildSystem}.build cell;
      };

      packages = eachSystem (scope: scope.cells // { default = scope.defaultCell; });
      legacyPackages = eachSystem (scope: scope.unnamedCells // { inherit (scope) gpuChecks; });
      apps = eachSystem (scope: scope.apps);
      checks = eachSystem (import ./checks);
      devShells = eachSystem (scope: {
        default = scope.callPackage ./matrix/shell.nix { };
      });
      formatter = eachSystem (scope: scope.pkgs.nixfmt-tree);
      overlays.default = final: _: {
        warpcell = self.packages.${final.stdenv.hostPlatform.system}.default;
        warpcellCells = scopes.${final.stdenv.hostPlatform.system}.cells;
      };
      hydraJobs = {
        cells = eachSystem (scope: scope.cells);
        inherit (self) checks;
      };
    };
}
