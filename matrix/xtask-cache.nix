# Shell lines that give xtask a cache with these wheels in it, so that it downloads nothing.
{ lib }:
wheels: ''
  export WARPCELL_CACHE=$TMPDIR/cache
  mkdir -p "$WARPCELL_CACHE/wheels"
  ${lib.concatMapStrings (wheel: ''
    ln -s ${wheel} "$WARPCELL_CACHE/wheels/${wheel.name}"
  '') wheels}
''
