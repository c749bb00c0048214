# Which cells exist, their names, and why the others do not. Only builtins are used.
# crates/xtask/src/cell.rs has the same rules, and checks/cells-agree.nix holds the two equal.
with builtins;
let
  axes = fromTOML (readFile ./axes.toml);
  pins = fromTOML (readFile ./pins.toml);

  optional = condition: item: if condition then [ item ] else [ ];
  first = items: if items == [ ] then [ ] else [ (head items) ];
  last = items: elemAt items (length items - 1);
  unique = foldl' (seen: item: seen ++ optional (!elem item seen) item) [ ];
  each = items: choices: concatMap choices items;
  listed = items: concatStringsSep ", " (map toString items);
  digits = replaceStrings [ "." ] [ "" ];
  number = version: fromJSON (digits version);
  major = version: head (splitVersion version);
  platformOf = replaceStrings [ "-linux" ] [ "" ];

  versions = map (toolkit: toolkit.version) axes.cuda;
  toolkits = mapAttrs (_: head) (groupBy (toolkit: toolkit.version) axes.cuda);
  ncclsOf = selection: sort lessThan (unique (concatMap (toolkit: toolkit.nccl) selection));
  sameMajor = cuda: filter (toolkit: major toolkit.version == major cuda) axes.cuda;
  usableNccls = mapAttrs (cuda: _: ncclsOf (sameMajor cuda)) toolkits;

  # A request has every field of `describe`'s argument. A null NCCL is the default, and no SMs is all.
  complete =
    request:
    let
      toolkit = toolkits.${request.cuda};
    in
    if request.cuda == null then
      request
    else
      request
      // {
        nccl = if request.nccl == null then head toolkit.nccl else request.nccl;
        sms = if request.sms == [ ] then toolkit.sms else request.sms;
      };

  spell =
    request:
    concatStringsSep "-" (
      optional (request.system != request.buildSystem) (platformOf request.system)
      ++ (
        if request.cuda == null then
          [ "cpu" ]
        else
          [ "cuda${digits request.cuda}" ]
          ++ optional (request.nccl != null) "nccl${digits request.nccl}"
          ++ (if request.sms == [ ] then [ "all" ] else map (sm: "sm${toString sm}") request.sms)
      )
      ++ optional (request.profile == "debug") "debug"
    );

  toCell =
    request:
    let
      cell = complete request;
      toolkit = toolkits.${cell.cuda};
      shortest = {
        nccl = if cell.nccl == head toolkit.nccl then null else cell.nccl;
        sms = if cell.sms == toolkit.sms then [ ] else cell.sms;
      };
    in
    cell // { name = spell (cell // shortest); };

  versionOf = cell: library: if library == "nccl" then cell.nccl else toolkits.${cell.cuda}.${library};

  pin =
    cell: library: system:
    let
      package = axes.libraries.${library}.packages.${major cell.cuda};
    in
    pins.${package}.${versionOf cell library}.${platformOf system} or null;

  cudaReasons =
    { cuda, ... }:
    let
      cause =
        if elem cuda axes.unavailable.cuda then
          "NVIDIA has no wheels for CUDA ${cuda}"
        else
          "CUDA ${cuda} is not in the matrix";
    in
    optional (!elem cuda versions) "${cause}; the versions are ${listed versions}";

  ncclReasons =
    { cuda, nccl, ... }:
    let
      usable = usableNccls.${cuda};
      cause =
        if elem nccl axes.unavailable.nccl then
          "NVIDIA has no wheels for NCCL ${nccl}"
        else if elem nccl (ncclsOf axes.cuda) then
          "NCCL ${nccl} is pinned for another CUDA major"
        else
          "nccl${digits nccl} is not in the matrix";
    in
    optional (!elem nccl usable) "${cause}; CUDA ${major cuda} takes NCCL ${listed usable}";

  smReasons =
    { cuda, sms, ... }:
    let
      toolkit = toolkits.${cuda};
      runs = chip: sm: sm / 10 == chip / 10 && sm < chip && !elem sm toolkit.specific;
      reason =
        chip:
        if any (runs chip) toolkit.sms then
          "SM ${toString chip} runs the pack of SM ${toString (last (filter (runs chip) toolkit.sms))}"
        else
          "CUDA ${cuda} has no SM ${toString chip}; it has ${listed toolkit.sms}";
    in
    map reason (filter (sm: !elem sm toolkit.sms) sms);

  # A cross cell exists only where the native one does, and also needs a compiler for its builder.
  wheelReasons =
    cell:
    let
      needs =
        library: title: system:
        optional (
          pin cell library system == null
        ) "no wheel of ${title} ${versionOf cell library} is pinned for ${platformOf system}";
    in
    needs "nvrtc" "NVRTC" cell.system
    ++ needs "nccl" "NCCL" cell.system
    ++ needs "cublaslt" "cuBLASLt" cell.system
    ++ needs "nvrtc" "NVRTC" cell.buildSystem;

  systemsFor =
    buildSystem:
    let
      builder = platformOf buildSystem;
      platforms = optional (axes.platforms ? ${builder}) builder ++ axes.platforms.${builder} or [ ];
    in
    map (platform: "${platform}-linux") platforms;

  # Why a request cannot be built, the main reason first; empty if it can.
  reasons =
    request:
    if !elem request.system (systemsFor request.buildSystem) then
      [ "${platformOf request.buildSystem} does not build for ${platformOf request.system}" ]
    else if !(request.profile == "release" || request.profile == "debug") then
      [ "the profile is release or debug" ]
    else if request.cuda == null then
      optional (request.nccl != null || request.sms != [ ]) "the cpu cell has no NCCL and no SMs"
    else if cudaReasons request != [ ] then
      cudaReasons request
    else
      concatMap (rule: rule (complete request)) [
        ncclReasons
        smReasons
        wheelReasons
      ];

  buildable = requests: map toCell (filter (request: reasons request == [ ]) requests);

  # The same CUDA with what it does have, and the closest CUDA that has what was asked for.
  nearest =
    request:
    let
      cuda = if request.cuda == null then "0" else request.cuda;
      inherit (toolkits.${cuda}) sms;
      closest = wanted: last ([ (head sms) ] ++ filter (sm: sm <= wanted) sms);
      sameCuda = optional (elem cuda versions) (request // { sms = unique (map closest request.sms); });
      distance = version: (gap: if gap < 0 then -gap else gap) (number version - number cuda);
      byDistance = sort (a: b: distance a < distance b) versions;
      otherCuda = map (version: request // { cuda = version; }) byDistance;
      best = requests: first (buildable (requests ++ map (it: it // { nccl = null; }) requests));
      names = unique (map (cell: cell.name) (best sameCuda ++ best otherCuda));
    in
    if names == [ ] then [ defaultName ] else names;

  refusal =
    request:
    if reasons request == [ ] then
      null
    else
      "there is no cell ${spell request}: ${head (reasons request)}.\nNearest cells: ${listed (nearest request)}";

  resolve = request: if refusal request == null then toCell request else throw (refusal request);

  describe =
    {
      system,
      buildSystem ? system,
      cuda,
      nccl ? null,
      sms ? [ ],
      profile ? "release",
    }:
    if !(cuda == null || isString cuda && match "[1-9][0-9]*\\.[0-9]" cuda != null) then
      throw ''`cuda` is a version such as "12.4", or null for the cpu cell''
    else if !(nccl == null || isString nccl) then
      throw ''`nccl` is a version such as "2.21.5"''
    else if !(isList sms && all isInt sms) then
      throw "`sms` is a list of numbers such as [ 80 90 ]"
    else
      resolve {
        inherit
          system
          buildSystem
          cuda
          nccl
          profile
          ;
        sms = sort lessThan (unique sms);
      };

  gpuChoices =
    cuda: nccls: sms:
    each nccls (
      nccl:
      map (set: {
        inherit cuda nccl;
        sms = set;
      }) (map (sm: [ sm ]) sms ++ axes.sm_sets ++ [ [ ] ])
    );

  requestsOn =
    buildSystem: choices:
    each (systemsFor buildSystem) (
      system:
      each [ "release" "debug" ] (
        profile: map (choice: choice // { inherit buildSystem system profile; }) choices
      )
    );

  cpuChoice = {
    cuda = null;
    nccl = null;
    sms = [ ];
  };
  namedChoices = [ cpuChoice ] ++ each axes.cuda (it: gpuChoices it.version it.nccl it.sms);
  buildSystems = map (platform: "${platform}-linux") (attrNames axes.platforms);
  cells = each buildSystems (system: buildable (requestsOn system namedChoices));

  # Every version and chip that someone may type, so that `nix build` can answer with a cell or a reason.
  typedChoices = each (versions ++ axes.unavailable.cuda) (
    cuda:
    gpuChoices cuda ([ null ] ++ ncclsOf axes.cuda ++ axes.unavailable.nccl) (
      unique (concatMap (toolkit: toolkit.sms) axes.cuda) ++ axes.later_minors
    )
  );

  byName = name: items: mapAttrs (_: head) (groupBy name items);
  defaultName = "cuda${digits axes.default.cuda}-sm${toString axes.default.sm}";
in
{
  inherit
    axes
    pins
    pin
    cells
    describe
    resolve
    refusal
    defaultName
    ;
  cellsBySystem = mapAttrs (_: byName (cell: cell.name)) (groupBy (cell: cell.buildSystem) cells);
  typedRequests = buildSystem: byName spell (requestsOn buildSystem typedChoices);
}
