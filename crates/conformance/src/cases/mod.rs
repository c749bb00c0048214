//! The one case list.

mod append;
mod bad_values;
mod graphs;
mod indexing;
mod kernels;
mod large;
mod merge;
mod mix;
mod numerics;
mod probes;
mod refusals;
mod repeats;
mod streams;

use crate::compare::{Expected, compare};
use crate::spec::Spec;
use crate::{Context, Outcome};

type Run = Box<dyn Fn(&Context) -> Outcome + Send + Sync>;

/// One named check.
pub struct Case {
    /// `group/what-it-shows`.
    pub name: String,
    quick: bool,
    /// It captures a graph or provokes a fault, which the whole GPU sees, so no other case may run beside it.
    pub(crate) exclusive: bool,
    pub(crate) run: Run,
}

impl Case {
    fn quick_if(&mut self, quick: bool) -> &mut Self {
        self.quick = quick;
        self
    }

    fn quick(&mut self) -> &mut Self {
        self.quick_if(true)
    }

    fn exclusive(&mut self) -> &mut Self {
        self.exclusive = true;
        self
    }
}

#[derive(Default)]
struct List(Vec<Case>);

impl List {
    fn add(
        &mut self,
        name: impl Into<String>,
        run: impl Fn(&Context) -> Outcome + Send + Sync + 'static,
    ) -> &mut Case {
        let index = self.0.len();
        self.0.push(Case { name: name.into(), quick: false, exclusive: false, run: Box::new(run) });
        &mut self.0[index]
    }

    /// One attention call, against the reference.
    fn attend(&mut self, name: impl Into<String>, spec: Spec) -> &mut Case {
        self.add(name, move |context| context.attend(&spec).map(drop))
    }
}

/// Requires values that a case can work out by hand. They are split evenly among `answers`.
fn expect_values(name: &str, actual: &[f64], answers: &[f64], tolerance: f64) -> Outcome {
    let each = actual.len() / answers.len();
    let expected: Vec<_> =
        answers.iter().flat_map(|&value| vec![Expected { value, tolerance }; each]).collect();
    compare(name, &[answers.len(), each.max(1)], actual, &expected)
}

/// Which cases to run.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Only the few that show that an installation works.
    pub quick: bool,
    /// Large cases take their reduced form even on a GPU, as slow checking tools need.
    pub small: bool,
    /// Each is a case's name, or else a part of the names wanted. With none, every case is wanted.
    pub names: Vec<String>,
}

impl Selection {
    /// The cases, in their fixed order.
    pub fn cases(&self) -> Vec<Case> {
        let mut list = List::default();
        let groups = [
            large::add,
            kernels::add,
            mix::add,
            numerics::add,
            indexing::add,
            repeats::add,
            append::add,
            merge::add,
            refusals::add,
            bad_values::add,
            streams::add,
            graphs::add,
            probes::add,
        ];
        groups.iter().for_each(|add| add(&mut list));
        let is_a_name = |wanted: &String| list.0.iter().any(|case| case.name == *wanted);
        let parts: Vec<_> = self.names.iter().filter(|wanted| !is_a_name(wanted)).collect();
        let named =
            |name: &String| self.names.contains(name) || parts.iter().any(|part| name.contains(*part));
        list.0.retain(|case| (case.quick || !self.quick) && (self.names.is_empty() || named(&case.name)));
        list.0
    }

    pub(crate) fn is_whole(&self) -> bool {
        !self.quick && self.names.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::Selection;

    #[test]
    fn each_name_selects_its_case_alone() {
        let names: Vec<_> = Selection::default().cases().into_iter().map(|case| case.name).collect();
        assert_eq!(names.iter().collect::<BTreeSet<_>>().len(), names.len());
        let select =
            |name: &str| Selection { names: vec![name.into()], ..Selection::default() }.cases().len();
        assert_eq!(select("indexing/page-size-1"), 1);
        assert!(select("indexing/page-size") > 1);
    }
}
