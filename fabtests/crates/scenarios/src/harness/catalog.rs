//! The list of scenarios, and the supervisor that gives each a process, a log and a time limit.

use std::backtrace::Backtrace;
use std::io::{Read, Seek};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, panic};

use libtest_mimic::{Arguments, Failed, Trial};
use weft_process::{Guard, Variant};

use super::peer::{PEER_ARGUMENT, act_as_agent, serve};
use super::{SETTINGS, host};

const SCENARIO_ARGUMENT: &str = "--run-scenario";
const TIME_LIMIT: Duration = Duration::from_secs(240);
const SHOWN_LINES: usize = 25;

pub struct Scenario {
    name: String,
    run: Box<dyn Fn()>,
    variants: &'static [Variant],
    applies: bool,
    heavy: bool,
}

/// `scenarios![name, other: mark, ...]` lists functions of the current module, each with its marks.
#[macro_export]
macro_rules! scenarios {
    ($($function:ident $(: $($mark:ident)+)?),* $(,)?) => {
        vec![$($crate::harness::Scenario::new(module_path!(), stringify!($function), $function)$($(.$mark())+)?),*]
    };
}

impl Scenario {
    pub fn new(module: &str, name: &str, run: impl Fn() + 'static) -> Self {
        let name = format!("{}::{name}", module.rsplit("::").next().unwrap());
        Self { name, run: Box::new(run), variants: &[Variant::Default], applies: true, heavy: false }
    }

    /// Over shared memory it also runs with SAR forced and with mmap forced, and over TCP with the rendezvous forced.
    pub fn each_path(self) -> Self {
        match () {
            _ if SETTINGS.uses_shared_memory() => {
                Self { variants: &[Variant::Default, Variant::Sar, Variant::Mmap], ..self }
            }
            // An agent's peers would not get the parameter.
            _ if SETTINGS.uses_tcp && SETTINGS.agent.is_none() => {
                Self { variants: &[Variant::Default, Variant::Rendezvous], ..self }
            }
            _ => self,
        }
    }

    /// It is about shared memory.
    pub fn shm(self) -> Self {
        Self { applies: self.applies && SETTINGS.uses_shared_memory(), ..self }
    }

    /// It is about RDM endpoints on a device, in a guest.
    pub fn verbs(self) -> Self {
        Self { applies: self.applies && SETTINGS.uses_verbs(), ..self }
    }

    /// It is about TCP.
    pub fn tcp(self) -> Self {
        Self { applies: self.applies && SETTINGS.uses_tcp, ..self }
    }

    /// It is about either of those.
    pub fn network(self) -> Self {
        Self { applies: self.applies && !SETTINGS.uses_shared_memory(), ..self }
    }

    /// It needs MSG or DGRAM endpoints, which TCP does not carry.
    pub fn beyond_rdm(self) -> Self {
        Self { applies: self.applies && !SETTINGS.uses_tcp, ..self }
    }

    /// It is about an endpoint that has shared memory and a device.
    pub fn hybrid(self) -> Self {
        let is_hybrid = SETTINGS.provider == "weft" && SETTINGS.address.is_some() && !SETTINGS.uses_tcp;
        Self { applies: self.applies && is_hybrid, ..self }
    }

    /// It needs its peers on a second host.
    pub fn apart(self) -> Self {
        Self { applies: self.applies && SETTINGS.agent.is_some(), ..self }
    }

    /// It needs its peers on this host: to signal them, set their parameters or read their warnings.
    pub fn local(self) -> Self {
        Self { applies: self.applies && SETTINGS.agent.is_none(), ..self }
    }

    pub fn root(self) -> Self {
        Self { applies: self.applies && nix::unistd::geteuid().is_root(), ..self }
    }

    /// It takes gigabytes, or thousands of processes or descriptors. `--skip heavy` leaves it out.
    pub fn heavy(self) -> Self {
        Self { heavy: true, ..self }
    }

    fn trials(&self) -> impl Iterator<Item = Trial> {
        self.variants.iter().map(|&variant| {
            let path = if self.variants.len() > 1 { format!(" [{}]", variant.name()) } else { String::new() };
            let title = format!("{}{path}{}", self.name, if self.heavy { " [heavy]" } else { "" });
            let name = self.name.clone();
            Trial::test(title, move || supervise(&name, variant))
        })
    }
}

fn supervise(name: &str, variant: Variant) -> Result<(), Failed> {
    let mut log = tempfile::Builder::new().append(true).tempfile()?.into_file();
    let mut command = Command::new("/proc/self/exe");
    command.args([SCENARIO_ARGUMENT, name]).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    command.env("FI_PROVIDER", &SETTINGS.provider);
    // Scenarios that run at one time get different ports, eight each.
    static STARTED: AtomicU32 = AtomicU32::new(0);
    let block = (std::process::id() + STARTED.fetch_add(1, Ordering::Relaxed)) % 2500;
    command.env("WEFT_TEST_PORT", (10_000 + 8 * block).to_string());
    // glibc counts the chunks in a thread's cache as in use, which would look like a leak.
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    command.env("FI_LOG_LEVEL", env::var("FI_LOG_LEVEL").unwrap_or("warn".into()));
    for (name, value) in variant.parameters() {
        command.env(weft_process::parameter(&SETTINGS.provider, name), value);
    }
    let limit = TIME_LIMIT * SETTINGS.slowness + SETTINGS.soak;
    let status = Guard::spawn(&mut command)?.wait_until(Instant::now() + limit);

    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output);
    // The provider turns its own panics into error codes, which a scenario might take for the expected ones.
    let ending = match status {
        Some(status) if status.success() && !output.contains("panicked at") => {
            output.lines().filter_map(|line| line.strip_prefix(host::REPORT)).for_each(|line| print!("{line} ... "));
            return Ok(());
        }
        Some(status) if status.success() => output.lines().find(|line| line.contains("panicked at")).unwrap().into(),
        Some(status) => status.to_string(),
        None => format!("still running after {limit:?}"),
    };
    let lines: Vec<&str> = output.lines().collect();
    Err(format!("{ending}\n{}", lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")).into())
}

/// A failed check ends the process at once: unwinding would close objects whose operations are in flight.
fn exit_on_panic(role: &'static str) {
    panic::set_hook(Box::new(move |info| {
        let trace = Backtrace::force_capture().to_string();
        let steps: Vec<&str> = trace.lines().filter_map(|line| Some(line.split_once("/src/scenarios/")?.1)).collect();
        eprintln!("the {role} {info}\n  by way of {}", steps.join(", "));
        host::exit(101);
    }));
    fastrand::seed(SETTINGS.seed);
}

pub fn main(scenarios: &[Scenario]) -> ExitCode {
    match env::args().skip(1).collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [PEER_ARGUMENT] => {
            exit_on_panic("peer");
            serve();
        }
        [SCENARIO_ARGUMENT, name] => {
            exit_on_panic("scenario");
            (scenarios.iter().find(|scenario| scenario.name == name).expect("a scenario's name").run)();
        }
        ["--agent", address] => act_as_agent(address),
        _ => return run_all(scenarios),
    }
    ExitCode::SUCCESS
}

fn run_all(scenarios: &[Scenario]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments
        .test_threads
        .get_or_insert(if SETTINGS.address.is_none() || SETTINGS.uses_tcp && SETTINGS.agent.is_none() { 2 } else { 1 });
    if SETTINGS.address.is_none()
        && SETTINGS.agent.is_none()
        && let Err(error) = weft_process::enter_private_network()
    {
        eprintln!("no private network ({error}); another run on this host may disturb this one");
    }
    let (applying, others): (Vec<_>, Vec<_>) = scenarios.iter().partition(|scenario| scenario.applies);
    if !others.is_empty() {
        eprintln!(
            "{} scenarios are not run: they need another transport, peers in another place, or root",
            others.len()
        );
    }
    let conclusion = libtest_mimic::run(&arguments, applying.into_iter().flat_map(Scenario::trials).collect());
    if conclusion.num_passed == 0 && !arguments.list { ExitCode::FAILURE } else { conclusion.exit_code() }
}
