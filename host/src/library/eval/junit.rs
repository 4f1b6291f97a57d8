//! The report as JUnit XML.

use std::path::Path;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::{CaseResult, EvalReport, EvalStatus};
use crate::base::error::{Error, Result};
use crate::base::files;

const SUITE: &str = "bulkhead eval";

impl EvalReport {
    /// Every case that did not pass is a failure or an error there, whether or not it fails the gate.
    pub fn write_junit(&self, file: impl AsRef<Path>) -> Result<()> {
        let mut suite = TestSuite::new(SUITE);
        suite.add_test_cases(self.results.iter().map(test_case));
        let mut report = Report::new(SUITE);
        report.add_test_suite(suite);
        let xml =
            report.to_string().map_err(|cause| Error::host("make the JUnit report", cause))?;
        files::replace(file.as_ref(), xml.as_bytes(), files::Readers::Usual)
    }
}

fn test_case(result: &CaseResult) -> TestCase {
    let mut status = match result.status {
        EvalStatus::Pass => TestCaseStatus::success(),
        EvalStatus::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
        EvalStatus::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
    };
    let trace = result.run_id.iter().map(|id| format!("bulkhead trace {id}"));
    let details: Vec<String> = result.reasons.iter().cloned().chain(trace).collect();
    status.set_message(xml_text(details.first().map_or("", String::as_str)));
    status.set_description(xml_text(&details.join("\n")));

    let mut case = TestCase::new(xml_text(&result.case_id), status);
    case.set_classname(SUITE).set_time(result.took);
    let severity = result.severity.map(|severity| severity.to_string());
    for (name, value) in [
        ("severity", &severity),
        ("owner", &result.owner),
        ("incident", &result.incident),
        ("runId", &result.run_id),
    ] {
        case.add_properties(
            value.iter().map(|value| quick_junit::Property::new(name, xml_text(value))),
        );
    }
    case
}

/// The crate drops control characters, but not these two, which XML does not allow either.
fn xml_text(text: &str) -> String {
    text.replace(['\u{fffe}', '\u{ffff}'], "")
}
