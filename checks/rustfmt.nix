# The Rust code is formatted.
{ rust, sources }:
rust.craneLib.cargoFmt {
  inherit (rust.common) pname version;
  src = sources.checks;
  cargoExtraArgs = "--all";
}
