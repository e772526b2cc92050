//! After a cut-over: has all that the source lists by now moved, and does no worker poll there?

use anyhow::{Context, Result, bail, ensure};
use outlast_core::Time;
use outlast_proto::api::*;
use outlast_proto::import::{ImportRunRequest, ImportScheduleRequest, ImportScheduleResponse, Standing};

use super::Import;
use super::ledger::{Entry, Severity, State};

impl Import {
    /// Changes nothing, and gives what to print.
    pub(super) async fn verify(&self) -> Result<String> {
        ensure!(self.to.describe_namespace().await?.is_some(), "the target has no such namespace");
        self.list_runs(1).await?;
        self.each_run("Verifying".to_owned(), &[State::Unseen], async |entry| self.verify_run(entry).await)
            .await?;
        let mut schedules = 0;
        if self.query.is_none() {
            let verify_schedule = async |id: &str, original: DescribeScheduleResponse| {
                self.verify_schedule(id, original).await?;
                schedules += 1;
                Ok(())
            };
            self.each_schedule(verify_schedule).await?;
        }
        self.note_unpaused_schedules(Severity::Fault).await?;
        self.note_pollers(Severity::Fault).await?;
        Ok(format!(
            "{} runs and {schedules} schedules of the source have moved.",
            self.ledger.count(State::Live)?
        ))
    }

    async fn verify_schedule(&self, id: &str, original: DescribeScheduleResponse) -> Result<()> {
        let copy = self.to.describe_schedule(id).await?;
        let copy = copy.context("the target does not have it; run --cut-over again")?;
        let [copied, created] = [copy, original].map(|it| it.info.and_then(|info| info.create_time));
        ensure!(copied == created, "the target has another schedule of that id");
        let request = ImportScheduleRequest {
            namespace: self.to.namespace(),
            schedule_id: id.to_owned(),
            description: Some(DescribeScheduleResponse::default()),
            only_asks: true,
            ..Default::default()
        };
        let ImportScheduleResponse { was_live } = self.to.call(&request).await?;
        ensure!(was_live, "its copy still waits for the cut-over; run --cut-over again");
        Ok(())
    }

    async fn verify_run(&self, entry: &mut Entry) -> Result<()> {
        entry.state = State::Missing;
        let Some(description) = self.from.describe(&entry.run).await? else { return Ok(()) };
        let info = description.workflow_execution_info.clone().unwrap_or_default();
        let standing = if info.close_time.is_none() { Standing::Open } else { Standing::Past };
        if standing == Standing::Open {
            self.add_queues(&description)?;
        }
        let request = ImportRunRequest {
            standing: standing.into(),
            first_run_id: info.first_run_id,
            start_time: info.start_time,
            ..self.to.request_for(&entry.run)
        };
        let stored = self.to.import(request).await?;
        // Temporal deletes a run some time after it has expired.
        let has_expired = info.close_time.is_some_and(|at| Time::from(at) + self.retention < self.began_at);
        if stored.is_live {
            entry.state = State::Live;
        } else if stored.last_event_id > 0 {
            bail!("its copy still waits for the cut-over; run --cut-over again");
        } else if !has_expired {
            bail!("the target does not have it; run --cut-over again");
        }
        Ok(())
    }
}
