//! A check's verdicts as JSON and JUnit. The JSON is installed with a cell, so nothing in it varies between builds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use warpcell_conformance::{Plan, Stop, Verdict};

use crate::device::Device;
use crate::output::xml;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub tally: Tally,
    seed: u64,
    quick: bool,
    runs: Vec<Run>,
}

#[derive(Serialize)]
pub struct Run {
    device: String,
    pack: Option<String>,
    #[serde(flatten)]
    pub tally: Tally,
    cases: Vec<Entry>,
}

#[derive(Serialize)]
pub struct Tally {
    passed: usize,
    pub failed: usize,
    skipped: usize,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    verdict: Kind,
    #[serde(skip_serializing_if = "String::is_empty")]
    reason: String,
    #[serde(skip)]
    elapsed: Duration,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Passed,
    Failed,
    Skipped,
}

impl Tally {
    fn of<'a>(entries: impl Iterator<Item = &'a Entry> + Clone) -> Self {
        let count = |kind| entries.clone().filter(|entry| entry.verdict == kind).count();
        Self { passed: count(Kind::Passed), failed: count(Kind::Failed), skipped: count(Kind::Skipped) }
    }

    fn attributes(&self) -> String {
        let Self { passed, failed, skipped } = self;
        format!(r#"tests="{}" failures="{failed}" skipped="{skipped}""#, passed + failed + skipped)
    }
}

impl Run {
    pub fn new(device: Device, pack: Option<String>, verdicts: Vec<Verdict>) -> Self {
        let entry = |Verdict { name, outcome, elapsed, .. }| {
            let (verdict, reason) = match outcome {
                Ok(()) => (Kind::Passed, String::new()),
                Err(Stop::Failed(reason)) => (Kind::Failed, reason),
                Err(Stop::Skipped(reason)) => (Kind::Skipped, reason),
            };
            Entry { name, verdict, reason, elapsed }
        };
        let cases: Vec<_> = verdicts.into_iter().map(entry).collect();
        Self { device: device.to_string(), pack, tally: Tally::of(cases.iter()), cases }
    }

    fn title(&self) -> String {
        self.pack.as_ref().map_or(self.device.clone(), |pack| format!("{} {pack}", self.device))
    }

    pub fn summary(&self) -> String {
        let Tally { passed, failed, skipped } = self.tally;
        format!("{}: {passed} passed, {failed} failed, {skipped} skipped", self.title())
    }

    /// How many cases were skipped for each reason.
    pub fn skips(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for entry in self.cases.iter().filter(|entry| entry.verdict == Kind::Skipped) {
            *counts.entry(entry.reason.as_str()).or_default() += 1;
        }
        counts
    }

    fn junit(&self) -> String {
        let title = xml(&self.title());
        let case = |Entry { name, verdict, reason, elapsed }: &Entry| {
            let (name, reason, time) = (xml(name), xml(reason), elapsed.as_secs_f64());
            let body = match verdict {
                Kind::Passed => String::new(),
                Kind::Failed => format!(r#"<failure message="{reason}"/>"#),
                Kind::Skipped => format!(r#"<skipped message="{reason}"/>"#),
            };
            format!(
                "    <testcase classname=\"{title}\" name=\"{name}\" time=\"{time:.3}\">{body}</testcase>\n"
            )
        };
        let cases: String = self.cases.iter().map(case).collect();
        format!("  <testsuite name=\"{title}\" {}>\n{cases}  </testsuite>\n", self.tally.attributes())
    }
}

impl Report {
    pub fn new(plan: &Plan, runs: Vec<Run>) -> Self {
        let tally = Tally::of(runs.iter().flat_map(|run| &run.cases));
        Self { tally, seed: plan.seed, quick: plan.selection.quick, runs }
    }

    pub fn junit(&self) -> String {
        let suites: String = self.runs.iter().map(Run::junit).collect();
        let declaration = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
        format!(
            "{declaration}\n<testsuites name=\"warpcell\" {}>\n{suites}</testsuites>\n",
            self.tally.attributes()
        )
    }
}

#[cfg(test)]
mod tests {
    use warpcell_conformance::Selection;

    use super::*;

    #[test]
    fn each_kind_of_verdict_is_reported() {
        let outcomes =
            [Ok(()), Err(Stop::Failed("out[0] is <NaN>\nagain".into())), Err(Stop::Skipped("no GPU".into()))];
        let elapsed = Duration::from_millis(12);
        let verdicts =
            outcomes.map(|outcome| Verdict { name: "group/case".into(), outcome, elapsed, runs_alone: true });
        let plan = Plan { selection: Selection::default(), seed: 7, threads: 1, stop_at_failure: false };
        let report =
            Report::new(&plan, vec![Run::new(Device::Sim, Some("cuda124-sm90".into()), verdicts.into())]);
        insta::assert_snapshot!(serde_json::to_string_pretty(&report).unwrap() + "\n" + &report.junit());
    }
}
