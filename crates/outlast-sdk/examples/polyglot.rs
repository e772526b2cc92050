//! The Rust half of a program in two languages. `interop/sdks/test_rust_sdk.py` is the Python half.
//!
//! `polyglot work ADDRESS QUEUE` works on QUEUE, and calls Python on `QUEUE-python`.
//! `polyglot replay FILE` checks the workflow against a saved history.
//! `polyglot codec-server ADDRESS` serves the codec.
//!
//! If `PAYLOAD_KEY` holds 32 bytes, payloads are encrypted with them.

use outlast_sdk::codec::{AesGcm, CodecServer};
use outlast_sdk::{Activity, ActivityContext, Binary, Client, Context, Error, Replayer, Result};
use serde::{Deserialize, Serialize};

const SHOUT: Activity<String, String> = Activity::named("shout");
const REVERSE: Activity<Binary, Binary> = Activity::named("reverse");
const REFUSE: Activity<(), ()> = Activity::named("refuse");

#[derive(Serialize, Deserialize)]
struct Declined {
    reason: String,
}

impl std::fmt::Display for Declined {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "declined: {}", self.reason)
    }
}

async fn call_python(ctx: Context, text: String) -> Result<(String, Vec<u8>, Option<Declined>)> {
    let python = format!("{}-python", ctx.info().task_queue);
    ctx.set_memo("text", ctx.side_effect(|| text.clone()));
    let shouted = ctx.activity(SHOUT, &text).task_queue(&python).await?;
    let reversed = ctx.activity(REVERSE, Binary(vec![0, 1, 255])).task_queue(&python).await?;
    let refusal = ctx.activity(REFUSE, ()).task_queue(&python).await.err();
    Ok((shouted, reversed.0, refusal.and_then(|error| error.downcast())))
}

/// Two arguments from another language arrive as a tuple.
async fn repeat(_: ActivityContext, (text, times): (String, usize)) -> Result<Binary> {
    Ok(Binary(text.repeat(times).into()))
}

async fn decline(_: ActivityContext, reason: String) -> Result<()> {
    Err(Error::typed(Declined { reason }).non_retryable())
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let key =
        std::env::var("PAYLOAD_KEY").ok().map(|key| <[u8; 32]>::try_from(key.as_bytes())).transpose()?;
    let codec = key.map(|key| AesGcm::new("example", &key));
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match (&arguments.iter().map(String::as_str).collect::<Vec<_>>()[..], codec) {
        (&["work", address, queue], codec) => {
            let client = match codec {
                Some(codec) => Client::builder().codec(codec),
                None => Client::builder(),
            };
            let queue = client.connect(address).await?.task_queue(queue);
            queue.worker().workflow(call_python).activity(repeat).activity(decline).run().await
        }
        (&["replay", file], None) => Replayer::new().workflow(call_python).replay_file(file).await,
        (&["codec-server", address], Some(codec)) => {
            CodecServer::new(codec).serve(tokio::net::TcpListener::bind(address).await?).await
        }
        _ => Err(Error::new("usage: polyglot work ADDRESS QUEUE | replay FILE | codec-server ADDRESS")),
    }
}
