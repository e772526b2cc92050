//! What a namespace has beside its runs: settings and search attributes.

use anyhow::Result;
use outlast_core::{span, wire_span};
use outlast_proto::api::*;
use outlast_proto::import::WAITING;
use tonic::Code;

use super::Import;
use super::client::{NamespaceClient, Unreachable};
use super::ledger::Severity;
use super::loss::Loss;

/// The target's retention, until the source's own is set.
const FIRST_RETENTION: Duration = Duration { seconds: 30 * 86_400, nanos: 0 };

impl NamespaceClient {
    async fn config(&self) -> Result<NamespaceConfig> {
        Ok(self.describe_namespace().await?.and_then(|it| it.config).unwrap_or_default())
    }

    /// Registers the namespace, unless it exists.
    pub async fn register(&self) -> Result<()> {
        let namespace = self.namespace();
        let workflow_execution_retention_period = Some(FIRST_RETENTION);
        let request =
            RegisterNamespaceRequest { namespace, workflow_execution_retention_period, ..Default::default() };
        self.call_unless_refused::<_, ()>(&request, &[Code::AlreadyExists]).await.map(drop)
    }
}

impl Import {
    /// Notes a failure that concerns only this subject.
    pub(super) fn note_failure(&self, severity: Severity, subject: &str, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if !error.is::<Unreachable>() => self.ledger.note(severity, subject, error),
            other => other,
        }
    }

    pub(super) async fn prepare_namespace(&self, original: DescribeNamespaceResponse) -> Result<()> {
        let info = original.namespace_info.unwrap_or_default();
        let config = original.config.unwrap_or_default();
        let namespace = self.to.namespace();
        let subject = "the namespace";
        self.to.register().await?;
        self.to.add_former_id(&info.id).await?;
        let note = |text: &str| self.ledger.note(Severity::Note, subject, text);
        let target_config = self.to.config().await?;
        let archives = [
            (config.history_archival_state(), target_config.history_archival_state()),
            (config.visibility_archival_state(), target_config.visibility_archival_state()),
        ];
        for (_, at_target) in
            archives.into_iter().filter(|(at_source, _)| *at_source == ArchivalState::Enabled)
        {
            note("what it has archived stays behind")?;
            if at_target != ArchivalState::Enabled {
                self.note_loss(
                    Loss::Archival,
                    subject,
                    "the target would delete its runs unarchived; turn archival on there",
                )?;
            }
        }
        if config.bad_binaries.is_some_and(|bad| !bad.binaries.is_empty()) {
            self.note_loss(Loss::Rules, subject, "its bad binaries stay behind")?;
        }
        if original.replication_config.is_some_and(|it| it.clusters.len() > 1) {
            note("its replication to other clusters stays behind")?;
        }
        let retention = config.workflow_execution_retention_ttl;
        let all_runs = self.to.count("").await?;
        let staged_runs = self.to.count(&format!("TemporalPauseInfo = '{WAITING}'")).await?;
        if all_runs > staged_runs {
            note("it is in use at the target, so its description, owner and data there stay as they are")?;
            if span(target_config.workflow_execution_retention_ttl) < self.retention {
                note(&format!(
                    "the cut-over lengthens its retention at the target to the source's {:?}",
                    self.retention
                ))?;
            }
        } else {
            let NamespaceInfo { description, owner_email, data, state, .. } = info;
            let update_info = Some(UpdateNamespaceInfo { description, owner_email, data, state });
            let config =
                Some(NamespaceConfig { workflow_execution_retention_ttl: retention, ..Default::default() });
            // Two requests, so that a refusal of one leaves the other to take effect.
            for (update_info, config) in [(update_info, None), (None, config)] {
                let request = UpdateNamespaceRequest {
                    namespace: namespace.clone(),
                    update_info,
                    config,
                    ..Default::default()
                };
                self.note_failure(Severity::Note, subject, self.to.call(&request).await)?;
            }
        }
        // Temporal Cloud keeps this method to itself.
        let request = ListSearchAttributesRequest { namespace: namespace.clone() };
        let attributes =
            self.from.call_unless_refused(&request, &[Code::PermissionDenied, Code::Unimplemented]).await?;
        let Some(ListSearchAttributesResponse { custom_attributes, .. }) = attributes else {
            return note(
                "the source does not show its search attributes, so only those that are in use come along",
            );
        };
        for attribute in custom_attributes {
            let subject = format!("search attribute {:?}", attribute.0);
            let request = AddSearchAttributesRequest {
                namespace: namespace.clone(),
                search_attributes: [attribute].into(),
            };
            self.note_failure(Severity::Fault, &subject, self.to.call(&request).await)?;
        }
        Ok(())
    }

    /// So that no run expires sooner than it would have at the source.
    pub(super) async fn lengthen_retention(&self) -> Result<()> {
        if span(self.to.config().await?.workflow_execution_retention_ttl) >= self.retention {
            return Ok(());
        }
        let config = NamespaceConfig {
            workflow_execution_retention_ttl: wire_span(self.retention),
            ..Default::default()
        };
        let request = UpdateNamespaceRequest {
            namespace: self.to.namespace(),
            config: Some(config),
            ..Default::default()
        };
        self.to.call(&request).await
    }
}
