//! What a namespace has beside its runs: settings, search attributes and schedules.

use std::collections::BTreeSet;

use anyhow::Result;
use outlast_core::span;
use outlast_proto::api::*;
use outlast_proto::import::{ImportScheduleRequest, ImportScheduleResponse, WAITING};
use tonic::Code;

use super::Import;
use super::end::{End, Unreachable};
use super::ledger::Gravity;

/// Until the source's own is set.
const FIRST_RETENTION: Duration = Duration { seconds: 30 * 86_400, nanos: 0 };

impl End {
    async fn schedule_ids(&self) -> Result<BTreeSet<String>> {
        let mut request = ListSchedulesRequest { namespace: self.namespace(), ..Default::default() };
        let mut ids = BTreeSet::new();
        loop {
            let page: ListSchedulesResponse = self.call(&request).await?;
            ids.extend(page.schedules.into_iter().map(|entry| entry.schedule_id));
            request.next_page_token = page.next_page_token;
            if request.next_page_token.is_empty() {
                return Ok(ids);
            }
        }
    }

    async fn describe_schedule(&self, id: &str) -> Result<Option<DescribeScheduleResponse>> {
        let request = DescribeScheduleRequest { namespace: self.namespace(), schedule_id: id.to_owned() };
        self.ask(&request, &[Code::NotFound]).await
    }

    /// Unless it exists.
    pub async fn register(&self) -> Result<()> {
        let (namespace, workflow_execution_retention_period) = (self.namespace(), Some(FIRST_RETENTION));
        let request =
            RegisterNamespaceRequest { namespace, workflow_execution_retention_period, ..Default::default() };
        self.ask::<_, ()>(&request, &[Code::AlreadyExists]).await.map(drop)
    }
}

impl Import {
    /// Notes a failure that concerns only this subject.
    fn tolerate(&self, gravity: Gravity, subject: &str, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if !error.is::<Unreachable>() => self.ledger.note(gravity, subject, error),
            other => other,
        }
    }

    pub(super) async fn prepare_namespace(&self, original: DescribeNamespaceResponse) -> Result<()> {
        let (info, config) =
            (original.namespace_info.unwrap_or_default(), original.config.unwrap_or_default());
        let (namespace, subject) = (self.to.namespace(), "the namespace");
        self.to.register().await?;
        self.to.add_former_id(&info.id).await?;
        let note = |text: &str| self.ledger.note(Gravity::Note, subject, text);
        if [config.history_archival_state(), config.visibility_archival_state()]
            .contains(&ArchivalState::Enabled)
        {
            note("its archive stays behind, and archival is not turned on at the target")?;
        }
        if config.bad_binaries.is_some_and(|bad| !bad.binaries.is_empty()) {
            note("its bad binaries stay behind")?;
        }
        if original.replication_config.is_some_and(|it| it.clusters.len() > 1) {
            note("its replication to other clusters stays behind")?;
        }
        let retention = config.workflow_execution_retention_ttl;
        if self.to.count("").await? > self.to.count(&format!("TemporalPauseInfo = '{WAITING}'")).await? {
            let text =
                "it is in use at the target, so its retention, description and data there stay as they are";
            note(&format!("{text}; the source keeps runs for {:?}", span(retention)))?;
        } else {
            let NamespaceInfo { description, owner_email, data, state, .. } = info;
            let update_info = Some(UpdateNamespaceInfo { description, owner_email, data, state });
            let config =
                Some(NamespaceConfig { workflow_execution_retention_ttl: retention, ..Default::default() });
            for (update_info, config) in [(update_info, None), (None, config)] {
                let request = UpdateNamespaceRequest {
                    namespace: namespace.clone(),
                    update_info,
                    config,
                    ..Default::default()
                };
                self.tolerate(Gravity::Note, subject, self.to.call(&request).await)?;
            }
        }
        // Temporal Cloud keeps this method to itself.
        let request = ListSearchAttributesRequest { namespace: namespace.clone() };
        let attributes = self.from.ask(&request, &[Code::PermissionDenied, Code::Unimplemented]).await?;
        let Some(ListSearchAttributesResponse { custom_attributes, .. }) = attributes else {
            return note(
                "the source does not show its search attributes, so create them at the target yourself",
            );
        };
        for attribute in custom_attributes {
            let subject = format!("search attribute {:?}", attribute.0);
            let request = AddSearchAttributesRequest {
                namespace: namespace.clone(),
                search_attributes: [attribute].into(),
            };
            self.tolerate(Gravity::Fault, &subject, self.to.call(&request).await)?;
        }
        Ok(())
    }

    pub(super) async fn each_schedule(
        &self,
        mut visit: impl AsyncFnMut(&str, DescribeScheduleResponse) -> Result<()>,
    ) -> Result<()> {
        for id in self.from.schedule_ids().await? {
            let outcome = match self.from.describe_schedule(&id).await {
                Ok(Some(schedule)) => visit(&id, schedule).await,
                other => other.map(drop),
            };
            self.tolerate(Gravity::Fault, &format!("schedule {id:?}"), outcome)?;
        }
        Ok(())
    }

    /// Deletes the copies of schedules that the source no longer has.
    async fn prune_schedules(&self) -> Result<()> {
        let originals = self.from.schedule_ids().await?;
        for id in self.to.schedule_ids().await?.difference(&originals) {
            let request = ImportScheduleRequest {
                namespace: self.to.namespace(),
                schedule_id: id.clone(),
                ..Default::default()
            };
            if !self.to.call::<ImportScheduleResponse>(&request).await?.was_live {
                self.ledger.note(
                    Gravity::Note,
                    &format!("schedule {id:?}"),
                    "the source no longer has it, so its copy is deleted",
                )?;
            }
        }
        Ok(())
    }

    /// Gives their number.
    pub(super) async fn carry_schedules(&self, releases: bool) -> Result<usize> {
        let mut count = 0;
        let carry = async |id: &str, description: DescribeScheduleResponse| {
            let note = |text: &str| self.ledger.note(Gravity::Note, &format!("schedule {id:?}"), text);
            if self.query.is_some() {
                return note("it stays behind, as all do with --query");
            }
            let info = description.info.clone().unwrap_or_default();
            let (namespace, schedule_id) = (self.to.namespace(), id.to_owned());
            let request =
                ImportScheduleRequest { namespace, schedule_id, description: Some(description), releases };
            if self.to.call::<ImportScheduleResponse>(&request).await?.was_live {
                return note("the target has a schedule of that id, which stays as it is");
            }
            count += 1;
            if info.buffer_size > 0 {
                note(&format!("{} actions that wait in its buffer stay behind", info.buffer_size))?;
            }
            if info.action_count > 0 {
                note("the result or failure of its last finished run is not passed on to its next")?;
            }
            Ok(())
        };
        self.each_schedule(carry).await?;
        self.prune_schedules().await?;
        Ok(count)
    }
}
