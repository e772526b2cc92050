//! Tests `workflow-clippy.toml`: `cargo clippy` fails here if a ban misses, or hits good code.

#![deny(unfulfilled_lint_expectations)]
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]
// Clippy reports `tokio::select!` against the crate, not against the function that uses it.
#![expect(clippy::disallowed_macros)]

use std::time::{Duration, Instant, SystemTime};
use std::{collections, env, fs, thread};

use outlast_sdk::{Context, Result, race};

macro_rules! banned {
    ($lint:ident: $($code:expr),+ $(,)?) => {$(
        #[expect(clippy::$lint)]
        let _ban = $code;
    )+};
}

pub async fn careless(then: SystemTime, start: Instant, span: Duration) {
    banned!(disallowed_methods:
        SystemTime::now(), then.elapsed(), Instant::now(), start.elapsed(),
        jiff::Timestamp::now(), jiff::Zoned::now(), tokio::time::Instant::now(),
        env::args(), env::args_os(), env::current_dir(), env::var("A"), env::var_os("A"), env::vars(), env::vars_os(),
        std::process::id(), fs::read("a"), fs::read_to_string("a"), fs::write("a", ""),
        || thread::sleep(span), thread::spawn(|| ()), tokio::spawn(async {}),
        tokio::time::sleep(span), tokio::time::timeout(span, async {}), uuid::Uuid::new_v4(),
    );
    banned!(disallowed_types:
        collections::HashMap::<u8, u8>::new(), collections::HashSet::<u8>::new(),
        fs::File::open("a"), None::<std::net::TcpStream>, std::process::Command::new("a"),
    );
}

pub async fn picks_with_tokio() {
    tokio::select! { () = async {} => {} }
}

#[expect(clippy::disallowed_macros)]
pub async fn picks_with_futures() {
    futures_util::select! { () = futures_util::future::ready(()) => {} }
}

#[deny(clippy::disallowed_macros)]
pub async fn careful(ctx: Context, span: Duration) -> Result<collections::BTreeMap<String, SystemTime>> {
    race(ctx.spawn(ctx.sleep(span)), ctx.timeout(span, ctx.wait_until(|| false))).await;
    Ok([(ctx.uuid().to_string(), ctx.now())].into())
}
