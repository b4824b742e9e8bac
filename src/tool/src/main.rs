//! The `weft` tool. The doctor meets the provider only as any application does, through libfabric; `status` reads the
//! pages that endpoints publish.

mod checks;
mod report;
mod peer;
mod status;
#[allow(unsafe_code)]
mod sys;

use std::{
    env,
    io::{self, Write},
    process::ExitCode,
};

use clap::{Arg, ArgAction, Command, value_parser};

const PROVIDERS: [&str; 5] = ["weft", "weft_shm", "weft_verbs", "shm", "verbs"];
const AFTER_HELP: &str = "\
Run it as the application runs: same user, container and environment.

Exit status:
  0  Weft works
  1  Weft cannot be used
  2  the arguments are wrong
  3  Weft works, with a warning";

const STATUS_HELP: &str = "\
It neither stops the processes nor needs a setting in them. They have to be your own.

Exit status:
  0  all were shown
  1  one could not be, or has no endpoint of Weft's
  2  the arguments are wrong";

/// What the doctor examines.
pub struct Subject {
    pub libfabric: String,
    pub provider: String,
    /// A running process that is to be a peer.
    pub pid: Option<i32>,
    /// Whether to wait for the doctor of another host, or the address that such a doctor has printed.
    pub listens: bool,
    pub remote: Option<String>,
}

fn command() -> Command {
    let option = |name: &'static str, value: &'static str| Arg::new(name).long(name).value_name(value);
    let options = [
        option("provider", "NAME")
            .short('p')
            .value_parser(PROVIDERS)
            .help("The provider to examine [default: the one of Weft's that FI_PROVIDER names, else weft]"),
        option("libfabric", "FILE").default_value("libfabric.so.1").help("The libfabric to load, such as MPI's own"),
        option("pid", "PID")
            .value_parser(value_parser!(i32).range(1..))
            .help("Also check what stands between this process and a running one, such as one in another container"),
        Arg::new("listen")
            .long("listen")
            .action(ArgAction::SetTrue)
            .conflicts_with("connect")
            .help("Also wait, for up to five minutes, for the doctor of another host; prints the command to run there"),
        option("connect", "ADDRESS").help("Also test the way to the doctor that listens at this address"),
        Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print the findings as JSON"),
    ];
    let doctor = Command::new("doctor").about("Find out why Weft is not used, or is slow").after_help(AFTER_HELP);
    let status =
        Command::new("status").about("Show what running processes are waiting for").after_help(STATUS_HELP).args([
            Arg::new("pids").value_name("PID").required(true).num_args(1..).value_parser(value_parser!(u32).range(1..)),
            Arg::new("json")
                .long("json")
                .action(ArgAction::SetTrue)
                .help("Print JSON; with --watch, one line each time"),
            Arg::new("watch")
                .long("watch")
                .action(ArgAction::SetTrue)
                .help("Look again each second, until they have all ended"),
        ]);
    Command::new("weft")
        .about("Tools for the Weft libfabric provider; see fi_weft(7)")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(doctor.args(&options))
        .subcommand(status)
        .subcommand(Command::new("peer").hide(true).args(&options))
}

fn chosen_provider() -> String {
    let list = env::var("FI_PROVIDER").unwrap_or_default().to_lowercase();
    let named = list.split(',').find(|name| PROVIDERS[..3].contains(name));
    named.filter(|_| !list.starts_with('^')).unwrap_or(PROVIDERS[0]).into()
}

fn main() -> ExitCode {
    let (name, arguments) = command().get_matches().remove_subcommand().unwrap_or_default();
    if name == "status" {
        let pids: Vec<u32> = arguments.get_many("pids").into_iter().flatten().copied().collect();
        return status::run(&pids, arguments.get_flag("json"), arguments.get_flag("watch"));
    }
    let subject = Subject {
        libfabric: arguments.get_one("libfabric").cloned().unwrap_or_default(),
        provider: arguments.get_one("provider").cloned().unwrap_or_else(chosen_provider),
        pid: arguments.get_one("pid").copied(),
        listens: arguments.get_flag("listen"),
        remote: arguments.get_one("connect").cloned(),
    };
    if name == "peer" {
        peer::serve(&subject);
        return ExitCode::SUCCESS;
    }
    let findings = checks::all(&subject);
    let text = if arguments.get_flag("json") { report::json(&findings) } else { report::text(&findings) };
    // A reader that has gone does not change the verdict.
    let _ = io::stdout().write_all(text.as_bytes());
    report::worst(&findings).exit_status().into()
}
