use crate::harness::Scenario;

pub fn all() -> Vec<Scenario> {
    Vec::new()
}
