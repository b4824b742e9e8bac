//! The doctor's checks, in the order in which a program meets what they check.

mod cma;
mod loading;
mod machine;
mod network;
mod transfer;

use crate::{
    Subject,
    report::{Finding, Status, worst},
};

pub fn all(subject: &Subject) -> Vec<Finding> {
    let mut findings = loading::check(subject);
    let is_loaded = worst(&findings) < Status::Failed;
    if !subject.provider.ends_with("verbs") {
        findings.extend(cma::check(subject));
    }
    findings.extend(machine::check(subject));
    if is_loaded {
        findings.extend((subject.provider == "weft").then(|| network::port(subject)));
        findings.extend(transfer::check(subject));
        findings.extend(network::other_host(subject));
    }
    findings
}

/// The text of a file of the kernel's, or nothing if it cannot be read.
fn read(path: impl AsRef<std::path::Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// What the names of a provider's environment variables begin with.
fn prefix(provider: &str) -> String {
    format!("FI_{}_", provider.to_uppercase())
}
