# The command and the shared libraries, side by side as in cargo's own folder.
{ rust, sources }:
rust.craneLib.buildPackage (
  rust.common
  // {
    pname = "warpcell-host";
    src = sources.host;
    cargoArtifacts = rust.dependencies;
    cargoExtraArgs = rust.hostSelection;
    postInstall = ''
      mv "$out"/bin/* "$out"/lib/* "$out"
      rmdir "$out/bin" "$out/lib"
    '';
    passthru.rustVersion = rust.version;
  }
)
