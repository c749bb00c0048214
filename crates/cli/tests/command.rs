//! The command as users run it. Tests of the simulator need the cell that `cargo xtask test` builds.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;

fn warpcell(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_warpcell"));
    command.args(arguments.split_whitespace()).env_remove("WARPCELL_DRIVER");
    command
}

fn cell() -> String {
    std::env::var("WARPCELL_CELL").expect("WARPCELL_CELL must name a built CUDA cell: run `cargo xtask test`")
}

fn json(command: &mut Command) -> Value {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    serde_json::from_slice(&stdout).unwrap()
}

fn refusal(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    assert_eq!(status.code(), Some(2));
    String::from_utf8(stderr).unwrap()
}

#[test]
fn the_cpu_passes_every_case_that_it_can_run() {
    let folder = tempfile::tempdir().unwrap();
    let junit = folder.path().join("report.xml");
    let report = json(warpcell("check --device cpu --seed 1 --json --junit").arg(&junit));
    assert_eq!(report["failed"], 0);
    let cases = report["runs"][0]["cases"].as_array().unwrap();
    assert_eq!(report["passed"], cases.iter().filter(|case| case["verdict"] == "passed").count());
    assert!(report["passed"].as_u64() > Some(500));
    assert_eq!(fs::read_to_string(junit).unwrap().matches("<testcase ").count(), cases.len());
}

#[test]
fn the_simulators_report_is_the_same_each_time() {
    let run = |jobs: &str| {
        json(warpcell("check --device sim --quick --json --cell").args([&cell(), "--jobs", jobs]))
    };
    let report = run("1");
    assert_eq!((&report["failed"], &report["skipped"]), (&0.into(), &0.into()));
    assert_eq!(report["runs"][0]["device"], "sim");
    assert_eq!(report, run("3"));
}

#[test]
fn the_simulator_cannot_pass_for_a_gpu() {
    let simulator = format!("{}/share/warpcell/check/libwarpcell_sim.so", cell());
    for subcommand in ["check", "bench"] {
        let message =
            refusal(warpcell(subcommand).args(["--device", "cuda"]).env("WARPCELL_DRIVER", &simulator));
        assert!(message.contains(&simulator), "{message}");
    }
}

#[test]
fn info_names_the_packs_and_why_there_is_no_driver() {
    let info =
        json(warpcell("info --json --cell").arg(cell()).env("WARPCELL_DRIVER", "/nonexistent/libcuda.so.1"));
    assert!(info["packs"][0]["kernels"].as_array().unwrap().contains(&"merge_states".into()));
    assert!(info["driver"]["unavailable"].as_str().unwrap().contains("/nonexistent/libcuda.so.1"));
    assert_eq!(info["cpu"]["level"], info["cpu"]["levels"][0]);
}

#[test]
fn bench_checks_and_times_every_kind_of_case() {
    let folder = tempfile::tempdir().unwrap();
    let (cases, svg) = (folder.path().join("cases.csv"), folder.path().join("plot.svg"));
    let rows = "name,kind,q_heads,kv_heads,head_dim,kv_dtype,lengths,head_order,q_tokens,shared_prefix,window,fused\n\
                plain,gqa,4,2,64,f16,1x1100+2x9,,,,,\n\
                fused,gqa,4,2,64,int4,2x50,hnd,3,,,true\n\
                <prefix>,gqa,2,1,64,fp8,3x100,,,64,50,\n\
                latent,mla,2,1,576,int8,1x70,,,,,true\n";
    fs::write(&cases, rows).unwrap();
    let report = json(
        warpcell("bench --device sim --isolated --replays 1 --json --cell")
            .arg(cell())
            .arg(&cases)
            .arg("--svg")
            .arg(&svg),
    );
    assert_eq!(report["cases"].as_array().unwrap().len(), 4);
    assert_eq!(report["cases"][0]["bytes"], 1118 * 2 * 2 * 64 * 2);
    assert!(fs::read_to_string(svg).unwrap().contains("&#60;prefix&#62;"));
    let report = json(&mut warpcell("bench --device cpu --lengths 2x4096 --q-heads 8 --replays 1 --json"));
    assert!(report["cases"][0]["share_of_read_limit"].as_f64() > Some(0.0));
}

#[test]
fn mistakes_get_a_cause() {
    let mistakes = [
        "check --device gpu",
        "check --device cpu --sm 90",
        "check --device cpu --case nothing-like-this",
        "check --device sim",
        "check --device cpu --junit /nonexistent/report.xml",
        "info --cell /nonexistent",
        "bench --device cpu /nonexistent/cases.csv",
        "bench --device cpu --lengths 4096",
        "bench --device cpu --lengths 1x9 --q-heads 10 --kv-heads 4",
        "bench --device cpu --isolated",
    ];
    let explain = |arguments| {
        let message = refusal(warpcell(arguments).env_remove("WARPCELL_CELL"));
        format!("{arguments}\n  {}\n", message.lines().next().unwrap())
    };
    insta::assert_snapshot!(mistakes.map(explain).concat());
}
