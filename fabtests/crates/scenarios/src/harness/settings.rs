//! What is chosen at run time, through the environment, so that every process of a scenario sees the same.

use std::env;
use std::sync::LazyLock;
use std::time::Duration;

pub struct Settings {
    pub provider: String,
    /// Whether the endpoints have TCP alone.
    pub uses_tcp: bool,
    /// The local address to open endpoints on, for providers that need one.
    pub address: Option<String>,
    /// Where an agent on another host starts peers.
    pub agent: Option<String>,
    /// The factor on every time limit.
    pub slowness: u32,
    /// How long the soak runs.
    pub soak: Duration,
    pub seed: u64,
    /// The first of the scenario's ports.
    pub port: u16,
}

fn number(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number: {text}")))
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    provider: env::var("WEFT_TEST_PROVIDER").unwrap_or("weft_shm".into()),
    uses_tcp: env::var("FI_WEFT_TRANSPORTS").is_ok_and(|list| list == "tcp"),
    address: env::var("WEFT_TEST_ADDRESS").ok(),
    agent: env::var("WEFT_TEST_AGENT").ok(),
    slowness: number("WEFT_TEST_SLOWNESS").unwrap_or(1) as u32,
    soak: Duration::from_secs(number("WEFT_TEST_SOAK").unwrap_or(5)),
    seed: number("WEFT_TEST_SEED").unwrap_or(1),
    port: number("WEFT_TEST_PORT").unwrap_or(10_000) as u16,
});

impl Settings {
    pub fn uses_shared_memory(&self) -> bool {
        !self.provider.contains("verbs") && self.agent.is_none() && !self.uses_tcp
    }

    pub fn uses_verbs(&self) -> bool {
        !self.uses_shared_memory() && !self.uses_tcp
    }

    /// The `node` argument that means this host.
    pub fn host(&self) -> &str {
        self.address.as_deref().unwrap_or("127.0.0.1")
    }
}

/// Sets a parameter for the fabrics that this process, and peers that it starts on this host, open later.
pub fn set_parameter(name: &str, value: impl ToString) {
    // SAFETY: scenarios call this before they start threads.
    unsafe { env::set_var(weft_process::parameter(&SETTINGS.provider, name), value.to_string()) }
}
