//! The rules, as transcripts. `REWRITE=1 cargo test --workspace transcripts` regenerates the output.
//!
//! A transcript is blocks of a command, `----` and its output, with an empty line between them.

mod queries;
mod stage;
mod values;
mod words;

use std::fs;

use stage::Stage;

/// `restarts` reloads the run from its stored bytes after every step, which must change nothing.
fn play(transcript: &str, restarts: bool) -> String {
    let mut stage = Stage::new(restarts);
    let blocks = transcript.split_terminator("\n\n").map(|block| {
        let input = block.split("\n----").next().unwrap().trim_end();
        let command = input.lines().find(|line| !line.starts_with('#')).expect("a block has a command");
        format!("{input}\n----\n{}\n", stage.run(command).join("\n"))
    });
    blocks.collect::<Vec<_>>().join("\n")
}

#[test]
fn transcripts_play_as_written() {
    let files: Vec<_> = fs::read_dir("tests/transcripts").unwrap().map(|file| file.unwrap().path()).collect();
    assert!(!files.is_empty());
    for path in files {
        if std::env::var_os("REWRITE").is_some() {
            fs::write(&path, play(&fs::read_to_string(&path).unwrap(), false)).unwrap();
        }
        let written = fs::read_to_string(&path).unwrap();
        for restarts in [false, true] {
            for (played, written) in play(&written, restarts).split("\n\n").zip(written.split("\n\n")) {
                assert!(
                    played == written,
                    "{path:?}, restarts: {restarts}, has\n{written}\nbut plays\n{played}"
                );
            }
        }
    }
}
