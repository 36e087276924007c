//! llama-server and ggml's RPC server, on loopback and under `ternel run`.

use crate::common::{CommandOutput, Run, assert_contains, get_project_path};
use crate::setup::{build_host_tool, generate_model, get_total};
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(120);

fn send_request(port: u16, path: &str, body: Option<&str>) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let (method, body) = body.map_or(("GET", ""), |body| ("POST", body));
    write!(
        stream,
        "{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )?;
    let mut response = String::new();
    stream.read_to_string(&mut response).map(|_| response)
}

struct Server {
    process: Child,
    port: u16,
}

impl Server {
    fn start(name: &str, arguments: &[&str], is_ready: impl Fn(u16) -> bool) -> Self {
        let program = build_host_tool("scalar", name);
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = Command::new(env!("CARGO_BIN_EXE_ternel"));
        command.arg("run").arg(program).args(["--host", "127.0.0.1", "--port", &port.to_string()]).args(arguments);
        command.env("TERNEL_LOG", "2").env("OMP_WAIT_POLICY", "passive").stdout(Stdio::null()).stderr(Stdio::piped());
        let (mut server, start_time) = (Self { process: command.spawn().unwrap(), port }, Instant::now());
        while !is_ready(port) {
            if server.process.try_wait().unwrap().is_some() {
                panic!("{name} exited:\n{}", server.read_log());
            }
            assert!(start_time.elapsed() < TIMEOUT, "{name} was not ready within {TIMEOUT:?}");
            std::thread::sleep(Duration::from_millis(100));
        }
        server
    }

    fn read_log(&mut self) -> String {
        std::io::read_to_string(self.process.stderr.take().unwrap()).unwrap()
    }

    fn stop(mut self) -> CommandOutput {
        // SAFETY: `kill` takes no pointer, and the process id is that of a child that has not been reaped.
        unsafe { libc::kill(self.process.id() as i32, libc::SIGTERM) };
        let stderr = self.read_log();
        CommandOutput { status: self.process.wait().unwrap(), stdout: String::new(), stderr }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Returns the arguments of the README's server command that follow `-m model.gguf`.
fn read_readme_server_options() -> Vec<String> {
    let readme = std::fs::read_to_string(get_project_path("README.md")).unwrap();
    let (_, section) = readme.split_once("\n## Results\n").expect("the README has a Results section");
    let (_, rest) = section.split_once("\n    ternel run llama-server -m model.gguf").expect("it has a server command");
    rest.lines().next().unwrap().split_whitespace().map(String::from).collect()
}

fn start_llama_server(model: &Path, options: &[&str]) -> Server {
    let is_healthy =
        |port| send_request(port, "/health", None).is_ok_and(|response| response.starts_with("HTTP/1.1 200"));
    Server::start("llama-server", &[&["-m", model.to_str().unwrap()], options].concat(), is_healthy)
}

fn post_json(port: u16, path: &str, body: &Value) -> Value {
    let response = send_request(port, path, Some(&body.to_string())).unwrap();
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

fn request_completion(port: u16, prompt_index: usize) -> Value {
    // The grammar keeps a random model's text valid UTF-8, which the server requires.
    let body = json!({
        "prompt": "Once upon a time, in a land far away,".repeat(1 + 5 * prompt_index), "n_predict": 24, "temperature": 0,
        "ignore_eos": true, "grammar": "root ::= [a-z ]+", "cache_prompt": false, "return_tokens": true,
    });
    let completion = post_json(port, "/completion", &body);
    assert_eq!(completion["tokens_predicted"], 24, "{completion}");
    completion
}

struct Completions {
    /// The greedy tokens for each of four prompts.
    tokens: Vec<Value>,
    draft_count: u64,
    accepted_count: u64,
    log: CommandOutput,
}

fn run_completions(model: &Path, options: &[&str], concurrency: usize) -> Completions {
    let server = start_llama_server(model, options);
    let (port, mut completions) = (server.port, Vec::new());
    for prompt_indices in [0, 1, 2, 3].chunks(concurrency) {
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(
                prompt_indices.iter().map(|&index| scope.spawn(move || request_completion(port, index))),
            );
            completions.extend(threads.into_iter().map(|thread| thread.join().unwrap()));
        });
    }
    let log = server.stop();
    assert!(log.status.success() && get_total(&log, "Q2_0 matmuls") > 500, "{}", log.stderr);
    let sum_timings = |key: &str| completions.iter().filter_map(|completion| completion["timings"][key].as_u64()).sum();
    Completions {
        tokens: completions.iter().map(|completion| completion["tokens"].clone()).collect(),
        draft_count: sum_timings("draft_n"),
        accepted_count: sum_timings("draft_n_accepted"),
        log,
    }
}

#[test]
fn the_readmes_server_command_keeps_greedy_text_under_parallel_requests_and_drafting() {
    let readme_options = read_readme_server_options();
    let readme_options = Vec::from_iter(readme_options.iter().map(String::as_str));
    for model in [generate_model("smollm2", "q2_0"), generate_model("bonsai2-talking", "q2_0")] {
        let expected = run_completions(&model, &["-np", "1", "-t", "1"], 1).tokens;
        let draft_options = ["--spec-type", "draft-simple", "-md", model.to_str().unwrap(), "--spec-draft-p-min", "0"];
        for extra_options in [&[][..], &["-t", "3", "-ub", "48"], &draft_options] {
            let actual = run_completions(&model, &[&readme_options, extra_options].concat(), 4);
            assert_eq!(actual.tokens, expected, "{extra_options:?}");
            assert_eq!(actual.draft_count > 0, extra_options == draft_options);
            assert_eq!(get_total(&actual.log, "declined"), 0, "{}", actual.log.stderr);
        }
    }
}

#[test]
fn accepted_and_rejected_mtp_drafts_keep_greedy_text() {
    let model = generate_model("bonsai2.5-small", "q2_0");
    let expected = run_completions(&model, &["-np", "1"], 1).tokens;
    let actual = run_completions(&model, &["-np", "1", "--spec-type", "draft-mtp", "--spec-draft-n-max", "3"], 1);
    assert_eq!(actual.tokens, expected);
    let Completions { accepted_count, draft_count, .. } = actual;
    assert!(
        0 < accepted_count && accepted_count < draft_count,
        "{accepted_count} of {draft_count} drafts were accepted"
    );
}

#[test]
fn embeddings_are_invariant_to_the_thread_count() {
    let model = generate_model("bonsai2-talking", "q2_0");
    let [first, second] = ["1", "3"].map(|thread_count| {
        let server = start_llama_server(&model, &["--embeddings", "--pooling", "last", "-t", thread_count]);
        let response = post_json(server.port, "/v1/embeddings", &json!({"input": "Once upon a time"}));
        assert!(get_total(&server.stop(), "Q2_0 matmuls") > 10);
        response["data"][0]["embedding"].as_array().unwrap_or_else(|| panic!("{response}")).clone()
    });
    assert!(first.len() == 512 && first[0] != first[1] && first == second);
}

#[test]
fn two_rpc_servers_share_a_model_and_both_use_ternel() {
    let is_listening = |port| TcpStream::connect(("127.0.0.1", port)).is_ok();
    let servers = [(); 2].map(|()| Server::start("ggml-rpc-server", &["-t", "1"], is_listening));
    let addresses = servers.each_ref().map(|server| format!("127.0.0.1:{}", server.port)).join(",");
    let mut command = Command::new(build_host_tool("scalar", "llama-bench"));
    command
        .arg("-m")
        .arg(generate_model("small", "q2_0"))
        .args(["-rpc", &addresses, "-ngl", "99", "-p", "40", "-n", "4", "-r", "1", "-t", "1"])
        .assert_success();
    for output in servers.map(Server::stop) {
        assert_contains(&output.stderr, "computing Q2_0 matmuls");
        // Any line but the announcement and the totals reports a fallback.
        let mut messages = output.stderr.lines().filter_map(|line| line.strip_prefix("ternel: "));
        assert!(
            messages.all(|message| message.starts_with("version ") || message.starts_with("total ")),
            "{}",
            output.stderr
        );
    }
}
