//! The rules, as transcripts: the files in `tests/transcripts/`.
//!
//! A transcript is blocks with an empty line between them. A block is comments and commands, then `----`,
//! then the output of those commands. `verbs.rs` lists the commands.
//!
//! - `TRANSCRIPT=reset` plays only the files whose names start with `reset`.
//! - `REWRITE=1` regenerates the output. Review the diff.

mod host;
mod lines;
mod nexus;
mod outbox;
mod phrase;
mod requests;
mod reset;
mod store;
mod updates;
mod verbs;
mod versions;
mod worker;

use std::path::{Path, PathBuf};
use std::{env, fs, panic};

use host::{Caching, Host};

#[test]
fn transcripts_play_as_written() {
    // Each plays even if another has failed, and is named even if it fails by a panic in the core.
    let mut failed = chosen_transcripts();
    failed.retain(|path| panic::catch_unwind(|| check(path)).is_err());
    assert!(failed.is_empty(), "these transcripts failed: {failed:?}");
}

fn check(path: &Path) {
    if env::var_os("REWRITE").is_some() {
        fs::write(path, play(&fs::read_to_string(path).unwrap(), Caching::Keep)).unwrap();
    }
    let written = fs::read_to_string(path).unwrap();
    for caching in [Caching::Keep, Caching::Reload] {
        for (played, written) in play(&written, caching).split("\n\n").zip(written.split("\n\n")) {
            assert!(played == written, "{path:?}, with {caching:?}, has\n{written}\nbut plays\n{played}");
        }
    }
}

fn chosen_transcripts() -> Vec<PathBuf> {
    let prefix = env::var("TRANSCRIPT").unwrap_or_default();
    let mut paths: Vec<_> = fs::read_dir("tests/transcripts")
        .unwrap()
        .map(|file| file.unwrap())
        .filter(|file| file.file_name().to_string_lossy().starts_with(&prefix))
        .map(|file| file.path())
        .collect();
    assert!(!paths.is_empty(), "no transcript's name starts with {prefix:?}");
    paths.sort();
    paths
}

/// Gives the transcript again, with the output that its commands have now.
fn play(transcript: &str, caching: Caching) -> String {
    let mut host = Host::new(caching);
    let mut blocks = Vec::new();
    for block in transcript.split_terminator("\n\n") {
        let input = block.split("\n----").next().unwrap().trim_end();
        let commands: Vec<_> = input.lines().filter(|line| !line.starts_with('#')).collect();
        assert!(!commands.is_empty(), "a block has no command:\n{input}");
        for command in commands {
            verbs::run(&mut host, command);
        }
        let lines = std::mem::take(&mut host.output);
        let output = if lines.is_empty() { "no events".to_owned() } else { lines.join("\n") };
        blocks.push(format!("{input}\n----\n{output}\n"));
    }
    blocks.join("\n")
}
