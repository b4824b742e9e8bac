//! Findings, and the two forms in which they are printed.

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Status {
    Ok,
    Warning,
    Failed,
}

impl Status {
    fn name(self) -> &'static str {
        ["ok", "warning", "failed"][self as usize]
    }

    /// clap ends with 2 for bad arguments.
    pub fn exit_status(self) -> u8 {
        [0, 3, 1][self as usize]
    }
}

pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub summary: String,
    pub cure: Option<String>,
    /// What the summary says, for programs.
    pub facts: Value,
}

impl Finding {
    pub fn ok(check: &'static str, summary: impl Into<String>) -> Self {
        Self { check, status: Status::Ok, summary: summary.into(), cure: None, facts: json!({}) }
    }

    pub fn warning(check: &'static str, summary: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { status: Status::Warning, cure: Some(cure.into()), ..Self::ok(check, summary) }
    }

    pub fn failed(check: &'static str, summary: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { status: Status::Failed, ..Self::warning(check, summary, cure) }
    }

    pub fn with(self, facts: Value) -> Self {
        Self { facts, ..self }
    }
}

pub fn worst(findings: &[Finding]) -> Status {
    findings.iter().map(|finding| finding.status).max().unwrap_or(Status::Ok)
}

pub fn text(findings: &[Finding]) -> String {
    let lines = findings.iter().map(|Finding { check, status, summary, cure, .. }| {
        let cure = cure.as_ref().map(|cure| format!("{:21}cure: {cure}\n", ""));
        format!("{:8}{check:13}{summary}\n{}", status.name(), cure.unwrap_or_default())
    });
    lines.collect()
}

pub fn json(findings: &[Finding]) -> String {
    let entries = findings.iter().map(|Finding { check, status, summary, cure, facts }| {
        json!({"check": check, "status": status.name(), "summary": summary, "cure": cure, "facts": facts})
    });
    format!("{:#}\n", json!({"status": worst(findings).name(), "findings": Value::from_iter(entries)}))
}
