//! One second of messages between two processes, and what the provider warns of meanwhile.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{Subject, peer::Peer, report::Finding, sys::Result};

pub fn check(subject: &Subject) -> Vec<Finding> {
    let mut warnings = BTreeSet::new();
    let outcome = Peer::start(subject).and_then(|mut leader| {
        let mut echo = Peer::start(subject)?;
        let outcome = exchange(&mut leader, &mut echo);
        warnings.extend(leader.finish().into_iter().chain(echo.finish()));
        outcome
    });
    let logged = warnings.into_iter().map(|warning| Finding::warning("log", warning, "see fi_weft(7)"));
    let failed =
        |error| Finding::failed("transfer", error, "mend what is reported above; FI_LOG_LEVEL=info tells more");
    logged.chain([outcome.map_or_else(failed, |facts| describe("transfer", facts))]).collect()
}

fn exchange(leader: &mut Peer, echo: &mut Peer) -> Result<Value> {
    let open = json!({"do": "open"});
    echo.tell(open.clone());
    let (_, echo_name) = (leader.ask(open)?, echo.hear()?);
    echo.tell(json!({"do": "echo"}));
    leader.tell(json!({"do": "lead", "peer": echo_name}));
    // If the echo fails, the leader waits in vain.
    leader.hear_unless_failing(echo)
}

pub fn describe(check: &'static str, facts: Value) -> Finding {
    let [small, large] =
        ["small_microseconds", "large_gigabytes_per_second"].map(|name| facts[name].as_f64().unwrap_or(f64::NAN));
    let paths: Vec<_> = facts["messages"].as_object().into_iter().flatten().map(|(path, _)| path.as_str()).collect();
    let summary = format!("8 bytes in {small:.2} us, 1 MiB at {large:.2} GB/s; paths: {}", paths.join(", "));
    Finding::ok(check, summary).with(facts)
}
