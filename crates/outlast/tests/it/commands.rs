//! The `outlast` command, as a user runs it.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use outlast_proto::api::*;
use tempfile::TempDir;

use crate::support::*;

fn outlast(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_outlast"));
    command.current_dir(folder).env_clear().args(line.split_whitespace());
    command
}

#[track_caller]
fn check(command: &mut Command, succeeds: bool, phrases: &[&str]) {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.success(), succeeds, "{text}");
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

const ANY_PORTS: &str = "serve --listen 127.0.0.1:0 --http-listen 127.0.0.1:0";

struct Running {
    process: Child,
    /// What the banner says, by its labels.
    lines: std::collections::HashMap<String, String>,
}

impl Running {
    fn start(folder: &Path, line: &str) -> Self {
        let mut process = outlast(folder, line).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = std::collections::HashMap::new();
        for line in BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap) {
            let mut words = line.split_whitespace().map(str::to_owned);
            lines.insert(words.next().unwrap(), words.next().unwrap());
            if lines.contains_key("Data:") {
                break;
            }
        }
        Self { process, lines }
    }

    async fn client(&self) -> WorkflowServiceClient<tonic::transport::Channel> {
        WorkflowServiceClient::connect(format!("http://{}", self.lines["Connect:"])).await.unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn config_shows_each_value_and_its_source() {
    let folder = TempDir::new().unwrap();
    let file = "store = 'file.db'\nlisten = 'localhost:1'\nthreads = 9\n[limits]\nsignals = 5\n";
    std::fs::write(folder.path().join("a.toml"), file).unwrap();
    let mut command = outlast(folder.path(), "config --config a.toml --store flag.db --set threads=3");
    command.envs([
        ("OUTLAST_STORE", "variable.db"),
        ("OUTLAST_LISTEN", "localhost:2"),
        ("OUTLAST_PORT", "tcp://x"),
    ]);
    let expected = [
        "store = \"flag.db\"  # flag --store",
        "listen = \"localhost:2\"  # variable OUTLAST_LISTEN",
        "threads = 3  # flag --set",
        "# Most signals that a run may receive.\nlimits.signals = 5  # file a.toml",
        "limits.history_events = 51200  # default",
    ];
    check(&mut command, true, &expected);

    std::fs::write(folder.path().join("b.toml"), command.output().unwrap().stdout).unwrap();
    check(
        &mut outlast(folder.path(), "config --config b.toml"),
        true,
        &["limits.signals = 5  # file b.toml"],
    );
}

#[test]
fn a_mistyped_setting_names_the_nearest() {
    let folder = TempDir::new().unwrap();
    let run = |line| outlast(folder.path(), line);
    std::fs::write(folder.path().join("a.toml"), "[limits]\nhistory_evnets = 5\n").unwrap();
    check(&mut run("config --config a.toml"), false, &["a.toml", "\"limits.history_events\"?"]);
    check(&mut run("serve --set lisen=x"), false, &["\"listen\"?"]);
    check(&mut run("config --set signals=1"), false, &["\"limits.signals\"?"]);
    check(run("config").env("OUTLAST_LIMITS_SIGNAL", "1"), false, &["OUTLAST_LIMITS_SIGNALS?"]);
    check(&mut run("config --set limits.signals=-1"), false, &["limits.signals must be a whole number"]);
}

#[test]
fn listening_beyond_loopback_needs_consent() {
    let folder = TempDir::new().unwrap();
    for line in
        ["serve --listen 0.0.0.0:0", "serve --http-listen [::]:0", "server start-dev --ip 0.0.0.0 --port 0"]
    {
        check(&mut outlast(folder.path(), line), false, &["--allow-anonymous"]);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_store_has_one_server_and_any_readers() {
    let folder = TempDir::new().unwrap();
    let server = Running::start(folder.path(), ANY_PORTS);
    server.client().await.start_workflow_execution(start_request("w")).await.unwrap();
    check(&mut outlast(folder.path(), ANY_PORTS), false, &["outlast.db", "another Outlast server"]);
    check(&mut outlast(folder.path(), "check"), true, &["1 runs match"]);

    let address = server.lines["Health:"].trim_start_matches("http://").trim_end_matches("/health");
    let mut socket = std::net::TcpStream::connect(address).unwrap();
    let mut answer = String::new();
    socket.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
}

#[tokio::test]
async fn check_finds_what_is_out_of_step() {
    let damages = [
        ("DELETE FROM history", "progress"),
        ("DELETE FROM backlog", "holds 0 tasks"),
        ("INSERT INTO seats SELECT namespace, kind, queue, '', 1 FROM backlog", "counts 1 running"),
        ("UPDATE machines SET wake_at_us = NULL", "would not wake"),
        ("UPDATE machines SET state = x'ff' WHERE name = 'w'", "damaged"),
        ("DELETE FROM aliases WHERE name = 'w'", "does not lead to it"),
    ];
    for (damage, finding) in damages {
        let folder = TempDir::new().unwrap();
        let server = Running::start(folder.path(), ANY_PORTS);
        let workflow_run_timeout = Some(Duration { seconds: 1000, nanos: 0 });
        let request = StartWorkflowExecutionRequest { workflow_run_timeout, ..start_request("w") };
        let mut client = server.client().await;
        client.start_workflow_execution(request).await.unwrap();
        // A count moves the run from the commit log to the tables.
        let count = CountWorkflowExecutionsRequest { namespace: "default".into(), ..Default::default() };
        client.count_workflow_executions(count).await.unwrap();
        drop(server);
        rusqlite::Connection::open(folder.path().join("outlast.db")).unwrap().execute_batch(damage).unwrap();
        check(&mut outlast(folder.path(), "check"), false, &[finding]);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn sigterm_ends_polls_and_exits_cleanly() {
    let folder = TempDir::new().unwrap();
    let mut server = Running::start(folder.path(), ANY_PORTS);
    let mut client = server.client().await;
    let (namespace, identity) = ("default".to_owned(), "worker".to_owned());
    let describe =
        DescribeTaskQueueRequest { namespace: namespace.clone(), task_queue: queue(), ..Default::default() };
    let poll =
        PollWorkflowTaskQueueRequest { namespace, identity, task_queue: queue(), ..Default::default() };
    let mut poller = client.clone();
    let poll = tokio::spawn(async move { poller.poll_workflow_task_queue(poll).await });
    eventually(async || {
        client.describe_task_queue(describe.clone()).await.unwrap().into_inner().pollers.pop()
    })
    .await;

    let kill = format!("kill -TERM {}", server.process.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(poll.await.unwrap().unwrap().into_inner().task_token, b"");
    assert!(eventually(async || server.process.try_wait().unwrap()).await.success());
    assert!(!folder.path().join("outlast.db-wal").exists(), "the file alone should hold everything");
}

#[tokio::test]
async fn start_dev_takes_the_flags_of_the_temporal_cli() {
    let folder = TempDir::new().unwrap();
    let line = "server start-dev --port 0 --namespace orders --ip 127.0.0.1 --log-format pretty --log-level never --headless \
                --ui-port 1 --search-attribute Colour=Keyword --dynamic-config-value limit.blobSize.error=77 \
                --dynamic-config-value unknown.key=true";
    let server = Running::start(folder.path(), line);
    let mut client = server.client().await;
    let request = DescribeNamespaceRequest { namespace: "orders".into(), ..Default::default() };
    let info = client.describe_namespace(request).await.unwrap().into_inner().namespace_info.unwrap();
    assert_eq!(info.limits.unwrap().blob_size_limit_error, 77);

    let red = outlast_core::search::Value::Keyword("red".into()).into_payload();
    let search_attributes = Some(SearchAttributes { indexed_fields: [("Colour".into(), red)].into() });
    let request =
        StartWorkflowExecutionRequest { namespace: "orders".into(), search_attributes, ..start_request("w") };
    client.start_workflow_execution(request).await.unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn start_dev_serves_the_ui_unless_it_is_headless() {
    let folder = TempDir::new().unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let answer = |flags: String| {
        let server = Running::start(folder.path(), &format!("server start-dev --port 0 {flags}"));
        let mut socket = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
        let mut answer = String::new();
        socket.write_all(b"GET /ui/default/overview HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        (server.lines.contains_key("Web"), answer)
    };
    let (is_in_banner, page) =
        answer(format!("--ui-port {port} --ui-codec-endpoint http://localhost:1/codec"));
    assert!(is_in_banner && page.contains("No problems"), "{page}");
    assert!(
        page.contains("default-src 'none'") && page.contains("connect-src 'self' http://localhost:1\r\n")
    );
    let (is_in_banner, page) = answer(format!("--headless --http-port {port}"));
    assert!(!is_in_banner && page.starts_with("HTTP/1.0 404"), "{page}");

    let refused = |line, words| check(&mut outlast(folder.path(), line), false, &[words]);
    refused("server start-dev --port 0 --http-port 1 --ui-port 2", "one port serves both");
    refused("server start-dev --port 0 --ui-codec-endpoint localhost:1", "codec_server must be an http");
}
