//! Tells a peer from a server that runs on a copy of its store, with the same name and id.
//!
//! The peer is whichever answers at its address. So a peer that is restored in place is accepted with no
//! operator, and one that moves must be upserted.

use std::sync::Arc;

use outlast_cluster::{Request, Routed};
use outlast_core::{Error, Result, Shard};
use outlast_history::Namespaces;

use super::Replicator;
use crate::schema::{Identity, NotePeerIncarnation};

impl Replicator {
    pub(super) fn is_known_incarnation(&self, caller: &Identity) -> Result<bool> {
        Ok(self.peer(&caller.name)?.incarnation == caller.incarnation)
    }

    /// Refuses any caller but a peer itself.
    pub(super) async fn admit(self: &Arc<Self>, caller: &Identity) -> Result<()> {
        self.recognise(&caller.name, &caller.id)?;
        if self.is_known_incarnation(caller)? {
            return Ok(());
        }
        let (here, name) = (self.cluster_name(), &caller.name);
        let address = self.peer(name)?.address;
        let refusal = |why: &str| {
            format!(
                "{here:?} takes the caller for a copy of {name:?}, because {why}; if {name:?} has moved, \
                 upsert its new address on {here:?}"
            )
        };
        match self.ask_identity(name).await {
            Ok(peer) if peer == *caller => self.node.cluster.ask(self, &NotePeerIncarnation { peer }).await,
            Ok(_) => Err(Error::Precondition(refusal(&format!("{address} serves another store")))),
            Err(error) => Err(Error::Unavailable(refusal(&format!("{address} cannot be asked ({error})")))),
        }
    }
}

impl Routed for NotePeerIncarnation {
    fn shard(&self) -> Shard {
        Namespaces::cluster_shard()
    }
}

impl Request for NotePeerIncarnation {
    const METHOD: &str = "NotePeerIncarnation";
    type Service = Replicator;
    type Reply = ();

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<()> {
        let edit = replicator.namespaces.edit_cluster(|_, cluster| {
            if let Some(peer) = cluster.peers.get_mut(&self.peer.name) {
                peer.incarnation = self.peer.incarnation;
            }
            Ok(())
        });
        edit.await
    }
}
