//! The command line.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Parser;
use weft_process::Variant;

/// Runs upstream's fabtests against a provider. A case that the provider is expected to pass fails the
/// run if it does anything else, "unsupported" included.
#[derive(Parser)]
pub struct Options {
    /// Run only the cases that contain one of these texts
    pub filter: Vec<String>,
    /// Leave out the cases that contain this text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub skip: Vec<String>,
    #[arg(short, long, default_value = "weft_shm")]
    pub provider: String,
    /// This host's address. With a loopback address the run gets a network namespace of its own
    #[arg(short, long, default_value = "127.0.0.1")]
    pub address: IpAddr,
    /// The address of another host, on which the client of each pair runs
    #[arg(long, requires = "client_wrap")]
    pub client_address: Option<IpAddr>,
    /// The command that runs a client there, split at spaces
    #[arg(long, value_name = "COMMAND")]
    pub client_wrap: Option<String>,
    /// Case lists: NAME.tsv in the cases folder
    #[arg(short, long, value_delimiter = ',', default_value = "standard")]
    pub list: Vec<String>,
    /// Run each case once for each of these: default, no-cma, sar, mmap, rendezvous
    #[arg(long, value_delimiter = ',', default_value = "default")]
    pub variant: Vec<Variant>,
    /// Set NAME=VALUE for the programs
    #[arg(short, long, value_parser = assignment)]
    pub env: Vec<(String, String)>,
    /// Also run the cases that are not expected to pass, and say what they do
    #[arg(long)]
    pub all: bool,
    /// Judge by expected/NAME.txt [default: the provider's name]
    #[arg(long, value_name = "NAME")]
    pub expect: Option<String>,
    /// Seconds for each case; a configuration of fi_ubertest gets ten times that
    #[arg(short, long, default_value_t = 120)]
    pub timeout: u64,
    /// Seconds after which a server that is not seen to listen is taken to be ready
    #[arg(long, default_value_t = 3)]
    pub patience: u64,
    /// Run each program under this command, split at spaces
    #[arg(long, value_name = "COMMAND", default_value = "")]
    pub wrap: String,
    /// The folder of fabtests' programs
    #[arg(long, env = "FABTESTS_BIN")]
    pub bin: PathBuf,
    /// The folder of case lists and expectations
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../../cases"))]
    pub cases: PathBuf,
    /// Show the output of every case
    #[arg(short, long)]
    pub verbose: bool,
}

impl Options {
    pub fn selects(&self, command: &str) -> bool {
        let any = |texts: &[String]| texts.iter().any(|text| command.contains(text));
        (self.filter.is_empty() || any(&self.filter)) && !any(&self.skip)
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}
