//! The doctor's two child processes. They are siblings, as MPI ranks are: Yama treats a parent differently.
//!
//! A peer takes one JSON request on each line of its input, and prints one answer for each.

use std::{
    env,
    io::{self, BufRead, BufReader, Read, Write},
    os::fd::AsFd,
    process::{Child, ChildStdout, Command, Stdio},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use serde_json::{Value, from_value, json};

use crate::{
    Subject,
    sys::{Result, endpoint::Endpoint, library::Library, process},
};

const PATIENCE_SECONDS: u32 = 30;
const LARGE: usize = 1 << 20;
const TIME_FOR_EACH_SIZE: Duration = Duration::from_millis(500);
/// Marks an answer among whatever the libraries print.
const MARK: &str = "weft-peer ";
static TOKEN: u64 = 0x5745_4654_5745_4654;

/// The doctor's handle on a peer.
pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
    log: Option<JoinHandle<Vec<String>>>,
}

impl Peer {
    pub fn start(subject: &Subject) -> Result<Self> {
        let spawn = || {
            Command::new(env::current_exe()?)
                .args(["peer", &format!("--libfabric={}", subject.libfabric), "--provider", &subject.provider])
                .env("FI_LOG_LEVEL", "warn")
                .env_remove("FI_LOG_PROV")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
        };
        let mut child = spawn().map_err(|error| format!("a second process cannot be started: {error}"))?;
        let (answers, mut errors) = child.stdout.take().zip(child.stderr.take()).ok_or("a pipe is missing")?;
        let origin = format!(":{}:core:", subject.provider);
        let log = thread::spawn(move || {
            let mut bytes = Vec::new();
            // What was read before a failure is still worth showing.
            let _ = errors.read_to_end(&mut bytes);
            let text = String::from_utf8_lossy(&bytes);
            text.lines().filter_map(|line| Some(line.split_once(&origin)?.1.split_once("<warn> ")?.1.into())).collect()
        });
        Ok(Self { child, answers: BufReader::new(answers), log: Some(log) })
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn tell(&mut self, request: Value) {
        // A peer that has ended shows in the next answer.
        let _ = self.child.stdin.as_mut().map(|input| writeln!(input, "{request}"));
    }

    pub fn hear(&mut self) -> Result<Value> {
        let mut lines = (&mut self.answers).lines().map_while(io::Result::ok);
        let Some(mut answer) = lines.find_map(|line| serde_json::from_str::<Value>(line.split_once(MARK)?.1).ok())
        else {
            let status = self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
            let is_late = status.contains("SIGALRM");
            return Err(if is_late {
                "no answer came in time".into()
            } else {
                format!("the test process ended with {status}")
            });
        };
        answer["error"].as_str().map(String::from).map_or_else(|| Ok(answer["value"].take()), Err)
    }

    /// This peer's answer, or the other's error if that comes first.
    pub fn hear_unless_failing(&mut self, other: &mut Self) -> Result<Value> {
        let pipes = [self.answers.get_ref().as_fd(), other.answers.get_ref().as_fd()];
        if process::first_readable(pipes) == 1 {
            other.hear()?;
        }
        self.hear()
    }

    pub fn ask(&mut self, request: Value) -> Result<Value> {
        self.tell(request);
        self.hear()
    }

    /// Ends the peer, and gives the warnings that the provider logged in it.
    pub fn finish(&mut self) -> Vec<String> {
        // Either fails only if the child has ended and been waited for.
        let _ = self.child.kill().and_then(|()| self.child.wait());
        self.log.take().and_then(|log| log.join().ok()).unwrap_or_default()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.finish();
    }
}

/// The main function of a peer.
pub fn serve(subject: &Subject) {
    process::end_after(PATIENCE_SECONDS);
    let mut endpoint = None;
    for line in io::stdin().lines().map_while(io::Result::ok) {
        let answer = match answer(&serde_json::from_str(&line).unwrap_or_default(), subject, &mut endpoint) {
            Ok(value) => json!({"value": value}),
            Err(error) => json!({"error": error}),
        };
        println!("{MARK}{answer}");
    }
}

fn answer(request: &Value, subject: &Subject, endpoint: &mut Option<Endpoint>) -> Result<Value> {
    let malformed = |error: serde_json::Error| error.to_string();
    match (request["do"].as_str(), endpoint.as_mut()) {
        (Some("show"), _) => Ok(json!(&raw const TOKEN as u64)),
        (Some("peek"), _) => {
            let (pid, address) = from_value(request["at"].clone()).map_err(malformed)?;
            let errno = match process::peek(pid, address) {
                Ok(word) if word == TOKEN => 0,
                other => other.err().and_then(|error| error.raw_os_error()).unwrap_or(libc::EFAULT),
            };
            Ok(json!(errno))
        }
        (Some("open"), _) => {
            let opened = Endpoint::open(Library::open(&subject.libfabric)?, &subject.provider)?;
            Ok(json!(endpoint.insert(opened).name()?))
        }
        (Some("lead"), Some(endpoint)) => lead(endpoint, request["peer"].as_str().unwrap_or_default()),
        (Some("echo"), Some(endpoint)) => {
            process::end_after(from_value(request["seconds"].clone()).unwrap_or(PATIENCE_SECONDS));
            echo(endpoint)
        }
        _ => Err(format!("{request} is not a request that can be served now")),
    }
}

/// The first message is the leader's name, and an empty one is the last.
fn echo(endpoint: &mut Endpoint) -> Result<Value> {
    let mut buffer = vec![0; LARGE];
    let len = endpoint.receive(&mut buffer)?;
    process::end_after(PATIENCE_SECONDS);
    endpoint.meet(&String::from_utf8_lossy(&buffer[..len]))?;
    while let len @ 1.. = endpoint.receive(&mut buffer)? {
        endpoint.send(&buffer[..len])?;
    }
    Ok(json!({}))
}

fn lead(endpoint: &mut Endpoint, echo: &str) -> Result<Value> {
    endpoint.meet(echo)?;
    endpoint.send(endpoint.name()?.as_bytes())?;
    let (small, large) = (seconds_one_way(endpoint, 8)?, seconds_one_way(endpoint, LARGE)?);
    endpoint.send(&[])?;
    let paths = endpoint.paths(&crate::status::PATHS)?.into_iter().filter(|(_, messages)| *messages > 0);
    Ok(json!({
        "small_microseconds": small * 1e6,
        "large_gigabytes_per_second": LARGE as f64 / large / 1e9,
        "messages": Value::from_iter(paths),
    }))
}

fn seconds_one_way(endpoint: &mut Endpoint, len: usize) -> Result<f64> {
    let (mut out, mut back): (Vec<_>, _) = ((0..len).map(|offset| (offset % 251) as u8).collect(), vec![0; len]);
    let mut trip = |round: u64| {
        out[..8].copy_from_slice(&round.to_le_bytes());
        endpoint.send(&out)?;
        let returned = endpoint.receive(&mut back)?;
        // Comparing everything each time would measure the comparison.
        let checked = if round == 0 { len } else { 8 };
        let is_intact = returned == len && back[..checked] == out[..checked];
        is_intact.then_some(()).ok_or_else(|| format!("a message of {len} bytes came back changed"))
    };
    trip(0)?;
    let (started, mut trips) = (Instant::now(), 0);
    while trips == 0 || started.elapsed() < TIME_FOR_EACH_SIZE {
        trips += 1;
        trip(trips)?;
    }
    Ok(started.elapsed().as_secs_f64() / (2 * trips) as f64)
}
