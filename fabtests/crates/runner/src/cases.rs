//! Case lists, and what a provider is expected to pass. `cases/README.md` has the formats.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::options::Options;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Unit,
    Pair,
    Multinode,
    Uber,
    Stress,
    Spoken,
}

pub struct Case {
    pub kind: Kind,
    pub command: String,
    pub expected: bool,
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn covers(pattern: &str, command: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == command, |prefix| command.starts_with(prefix))
}

fn parse(list: &str, expected: &str) -> Result<Vec<Case>> {
    let case = |line: &str| {
        let mut columns = line.split('\t');
        let kind = match columns.next() {
            Some("unit") => Kind::Unit,
            Some("pair") => Kind::Pair,
            Some("multinode") => Kind::Multinode,
            Some("uber") => Kind::Uber,
            Some("stress") => Kind::Stress,
            Some("spoken") => Kind::Spoken,
            _ => bail!("unknown kind of case in '{line}'"),
        };
        let command = columns.next().with_context(|| format!("no command in '{line}'"))?.to_owned();
        Ok(Case { kind, expected: entries(expected).any(|pattern| covers(pattern, &command)), command })
    };
    entries(list).skip(1).map(case).collect()
}

/// An expectation that names no case would be met by doing nothing.
fn check_expectations(expected: &str, known: &[Case]) -> Result<()> {
    for pattern in entries(expected) {
        ensure!(known.iter().any(|case| covers(pattern, &case.command)), "no list has the expected case '{pattern}'");
    }
    Ok(())
}

pub fn load(options: &Options) -> Result<Vec<Case>> {
    let name = options.expect.as_ref().unwrap_or(&options.provider);
    let path = options.cases.join(format!("expected/{name}.txt"));
    let expected = if options.all && !path.exists() { String::new() } else { read(&path)? };

    let mut known = Vec::new();
    for entry in fs::read_dir(&options.cases)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "tsv") {
            known.extend(parse(&read(&path)?, "")?);
        }
    }
    check_expectations(&expected, &known)?;

    let mut cases = Vec::new();
    for list in &options.list {
        cases.extend(parse(&read(&options.cases.join(format!("{list}.tsv")))?, &expected)?);
    }
    Ok(cases)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = "kind\tcase\npair\tfi_rdm\tpass\npair\tfi_rdm -U\nunit\tfi_eq_test -x\n";

    #[test]
    fn only_a_star_makes_an_expectation_a_prefix() {
        let cases = parse(LIST, "# comment\nfi_rdm\nfi_eq*\n").unwrap();
        assert_eq!(cases.iter().map(|case| case.expected).collect::<Vec<_>>(), [true, false, true]);
    }

    #[test]
    fn a_misspelt_expectation_is_an_error() {
        assert!(check_expectations("fi_rmd", &parse(LIST, "").unwrap()).is_err());
    }
}
