//! `outlast copy`.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use outlast_store::Progress;

#[derive(clap::Args)]
pub struct Flags {
    /// A file, or a postgres:// or mysql:// URL. Its servers can keep running
    #[arg(long, value_name = "STORE", env = "OUTLAST_FROM", hide_env_values = true)]
    from: String,
    /// A new file, or an empty database
    #[arg(long, value_name = "STORE", env = "OUTLAST_TO", hide_env_values = true)]
    to: String,
}

impl Flags {
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<String> {
        let (from, to) = (self.from.parse().context("--from")?, self.to.parse().context("--to")?);
        let style =
            ProgressStyle::with_template("{msg:9} {wide_bar} {human_pos} of {human_len} rows, {eta} left")?;
        let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        let report = move |Progress { is_verifying, rows_done, rows }| {
            bar.set_message(if is_verifying { "Verifying" } else { "Copying" });
            bar.set_length(rows);
            bar.set_position(rows_done);
        };
        let rows = outlast_store::copy(&from, &to, report).await?;
        Ok(format!("Copied {rows} rows to {to}, and verified them.\n"))
    }
}
